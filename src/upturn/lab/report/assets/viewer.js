// Strategies share most of their text, so each text is a list of numbered paragraphs.
const { traces, paragraphs, hasHeads } = JSON.parse(document.getElementById("trace-data").textContent);
for (const holder of traces.flatMap((trace) => [trace, ...trace.rounds, ...trace.candidates])) {
  for (const name of Object.keys(holder).filter((name) => /text$|^question$/.test(name))) {
    const numbers = holder[name];
    Object.defineProperty(holder, name, { get: () => numbers.map((number) => paragraphs[number]).join(""), enumerable: true });
  }
}
const [list, count, more] = ["traces", "count", "more"].map((id) => document.getElementById(id));
const filters = Object.fromEntries([...document.querySelectorAll(".filters [id]")].map((input) => [input.id, input]));
const PAGE = 20;
const outcomes = {
  all: () => true,
  right: (trace) => trace.correct,
  wrong: (trace) => !trace.correct,
  truncated: (trace) => trace.original_finish_reason === "length",
  corrected: (trace) => trace.corrected,
  fixed: (trace) => trace.correct && !trace.original_correct,
  broken: (trace) => !trace.correct && trace.original_correct,
};

function card(trace) {
  const graded = (answer, right, undecided) => `${answer ?? "no answer"} (${undecided ? "no verdict" : right ? "right" : "wrong"})`;
  const facts = [
    `Answer: ${graded(trace.answer, trace.correct, trace.undecided)}`,
    `gold: ${trace.gold}`,
    `${trace.tokens} tokens`,
    trace.corrected && `at first: ${graded(trace.original_answer, trace.original_correct)}`,
    trace.gate_score !== null && (hasHeads || !trace.corrects) && `${trace.corrects ? "gate score" : "confidence"} ${trace.gate_score.toFixed(2)}`,
    (hasHeads || trace.reason !== "gate_passed") && why(trace.reason),
  ];
  const summary = element("div", "note", facts.filter(Boolean).join(" · "));
  return element("article", "trace", element("div", "question", ...prose(trace.question)), summary, trace.left_out ? "" : renderTrace(hasHeads ? trace : withoutHeads(trace)));
}

// A control that needs no heads still runs as their method, with scores that mean nothing.
const withoutHeads = (trace) => ({ ...trace, options: [], rounds: trace.rounds.map((round) => ({ ...round, gate_score: null })) });

function searchable(trace) {
  const texts = [...trace.rounds.flatMap((r) => [r.kept_text + r.dropped_text, r.turn_text, r.suffix_text]), ...trace.candidates.map((c) => c.text)];
  return [trace.question, trace.gold, trace.answer, trace.text, ...texts].join("\n").toLowerCase();
}

function show(limit = PAGE) {
  const words = filters.search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = traces.filter((trace) => trace.strategy === filters.strategy.value
    && (!filters.seed || trace.seed === filters.seed.value)
    && outcomes[filters.outcome.value](trace)
    && words.every((word) => searchable(trace).includes(word)));
  list.replaceChildren(...matching.slice(0, limit).map(card));
  showEnds(list);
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
