const traces = JSON.parse(document.getElementById("trace-data").textContent);
const [list, count, more] = ["traces", "count", "more"].map((id) => document.getElementById(id));
const filters = Object.fromEntries([...document.querySelectorAll(".filters [id]")].map((input) => [input.id, input]));
const PAGE = 20;
const outcomes = {
  all: () => true,
  right: (trace) => trace.correct,
  wrong: (trace) => !trace.correct,
  truncated: (trace) => trace.original_finish_reason === "length",
  corrected: (trace) => trace.corrects && trace.corrected,
  fixed: (trace) => trace.corrects && trace.correct && !trace.original_correct,
  broken: (trace) => trace.corrects && !trace.correct && trace.original_correct,
};

function card(trace) {
  const graded = (answer, right) => `${answer ?? "no answer"} (${right ? "right" : "wrong"})`;
  const facts = [
    `Answer: ${graded(trace.answer, trace.correct)}`,
    `gold: ${trace.gold}`,
    `${trace.tokens} tokens`,
    trace.corrects && trace.corrected && `at first: ${graded(trace.original_answer, trace.original_correct)}`,
    trace.gate_score !== null && `${trace.corrects ? "gate score" : "confidence"} ${trace.gate_score.toFixed(2)}`,
    why(trace.reason),
  ];
  const summary = element("div", "note", facts.filter(Boolean).join(" · "));
  return element("article", "trace", element("div", "question", ...prose(trace.question)), summary, renderTrace(trace));
}

function searchable(trace) {
  const texts = [...trace.rounds.flatMap((r) => [r.dropped_text, r.suffix_text]), ...trace.candidates.map((c) => c.text)];
  return (trace.words ??= [trace.question, trace.gold, trace.answer, trace.text, ...texts].join("\n").toLowerCase());
}

function show(limit = PAGE) {
  const words = filters.search.value.toLowerCase().split(/\s+/);
  const matching = traces.filter((trace) => trace.strategy === filters.strategy.value
    && (!filters.seed || trace.seed === filters.seed.value)
    && outcomes[filters.outcome.value](trace)
    && words.every((word) => searchable(trace).includes(word)));
  list.replaceChildren(...matching.slice(0, limit).map(card));
  count.textContent = `Showing ${Math.min(limit, matching.length)} of ${matching.length} matching responses`;
  more.hidden = matching.length <= limit;
  more.onclick = () => show(limit + PAGE);
}

// The address holds the filters, so that they and the list come back together.
for (const input of Object.values(filters)) {
  input.oninput = () => {
    const state = new URLSearchParams(Object.values(filters).map((each) => [each.id, each.value]));
    history.replaceState(null, "", `#${state}`);
    show();
  };
}
onpageshow = onhashchange = () => {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const input of Object.values(filters)) {
    const offered = input.options ? [...input.options].some((o) => o.value === state.get(input.id)) : state.has(input.id);
    if (offered) input.value = state.get(input.id);
  }
  show();
};
