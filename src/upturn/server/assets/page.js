const [form, question, threshold, shown, effort, key, model, status, view] =
  ["form", "question", "threshold", "shown", "effort", "key", "model", "status", "view"].map((id) => document.getElementById(id));
const WRONG_KEY = "The key is wrong.";
let asked = null; // the question, its seed, and the results of its draft so far
let running = null;

class Refusal extends Error {}

// A header holds bytes, and a key may have any letter.
const authorized = () => ({ Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.value))}` });

function post(route, body, signal) {
  const headers = { "Content-Type": "application/json", ...authorized() };
  return fetch(route, { method: "POST", signal, headers, body: JSON.stringify(body) });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const blocks = (unread + part.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) if (block.startsWith("data: {")) yield JSON.parse(block.slice(6));
  }
}

function say(text, failed = false) {
  status.textContent = text;
  status.className = failed ? "failed" : "";
}

// A trace while it is written. Each paragraph is set for good once the next begins.
function liveTrace(number) {
  const paragraph = element("span", "");
  const block = passage("draft", `Trace ${number}`, paragraph);
  const probes = element("p", "note probes");
  block.append(probes);
  view.append(block);
  const box = paragraph.parentNode;
  return (event) => {
    if (event.probe) return probes.append(element("div", "probe", `Probe at ${probeText(event.probe)}`));
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
    paragraph.textContent += event.text;
    if (paragraph.textContent.endsWith("\n\n")) {
      const whole = element("span", "", ...prose(paragraph.textContent));
      paragraph.before(whole);
      paragraph.textContent = "";
      typeset(whole, post);
    }
    if (atEnd) box.scrollTop = box.scrollHeight;
  };
}

function outcome(trace) {
  const cutOff = trace.finish_reason === "length" ? " The text is truncated by the budget." : "";
  const answer = trace.answer === null ? "No short answer." : `Answer: ${trace.answer}.`;
  if (trace.strategy !== "correct") {
    const sure = trace.confidence === null ? "" : ` Confidence ${trace.confidence.toFixed(2)}.`;
    const held = trace.held_out ? " It was held out, and so not stopped early." : "";
    const undone = Object.entries(trace.undone).map(([what, reason]) => ` No ${what}: ${reason}.`).join("");
    return `${answer} It took ${trace.usage.generated_tokens} tokens, and ${why(trace.reason ?? "finished")}.${sure}${held}${cutOff}${undone}`;
  }
  const done = trace.corrected
    ? `Corrected by ${trace.action} at token ${trace.cut}: ${trace.original_answer ?? "no answer"} became ${trace.answer ?? "no answer"}.`
    : `Kept, as ${why(trace.reason)}.`;
  return `${answer} Gate score ${trace.gate_score.toFixed(2)}. ${done}${cutOff}`;
}

function show(trace) {
  const act = ({ action, cut }) => judgeAgain({ action, cut });
  say(outcome(trace));
  view.replaceChildren(renderTrace({ ...trace, corrects: trace.strategy === "correct" }, act));
  view.hidden = false;
  showEnds(view);
  typeset(view, post);
}

// A first request names no threshold, so that it is treated as any client's would be.
async function ask(options = {}) {
  running?.abort();
  const own = (running = new AbortController());
  const limit = options.threshold ?? Number(threshold?.defaultValue);
  const writers = new Map(), isFirst = !asked.results.length;
  let result = null;
  if (isFirst) view.hidden = true;
  say("Writing…");
  try {
    const body = { model: model.value, messages: [{ role: "user", content: asked.text }], seed: asked.seed, stream: true };
    const upturn = { events: true, trace: true, ...options };
    const response = await post("v1/chat/completions", { ...body, upturn, reasoning_effort: effort?.value || undefined }, own.signal);
    if (!response.ok) throw new Refusal(response.status === 401 ? WRONG_KEY : (await response.json()).error.message);
    for await (const event of events(response)) {
      if (event.error) throw new Refusal(event.error.message);
      result = event.upturn ?? result;
      const told = event.upturn_event;
      if (!(told && isFirst)) continue; // a draft that is judged again stays in view meanwhile
      if (!writers.size) view.replaceChildren();
      view.hidden = false;
      if (!writers.has(told.trace)) writers.set(told.trace, liveTrace(writers.size + 1));
      writers.get(told.trace)(told);
    }
    if (!result) throw new Error();
  } catch (error) {
    if (own.signal.aborted) return;
    running = null;
    const cause = error instanceof Refusal ? error.message : "The server stopped answering.";
    return say(cause + (writers.size ? " The draft below is incomplete." : ""), true);
  }
  running = null;
  asked.results.push({ limit, options, result });
  show(result);
  if (!sameDecisions(result, limit)) followThreshold();
  showDashboard();
}

// The same seed gives the same endings, so that only the decision can change.
function judgeAgain(options) {
  ask({ threshold: threshold.valueAsNumber, draft_ids: asked.results[0].result.original_ids, ...options });
}

function sameDecisions(result, limit) {
  if (!threshold || result.strategy !== "correct") return true;
  const scores = [result.gate_score, ...result.rounds.slice(0, -1).map((round) => round.gate_score)];
  return scores.every((score) => score === null || score < limit === score < threshold.valueAsNumber);
}

function followThreshold() {
  if (!asked?.results.length || running) return; // the answer under way looks again when it ends
  const known = asked.results.find((each) => !each.options.action && sameDecisions(each.result, each.limit));
  if (known) show(known.result);
  else judgeAgain({});
}

form.onsubmit = (event) => {
  event.preventDefault();
  asked = { text: question.value, seed: threshold ? Math.floor(Math.random() * 2 ** 31) : undefined, results: [] };
  ask();
};
if (effort) effort.onchange = () => asked && form.requestSubmit();
if (threshold) {
  threshold.oninput = onpageshow = () => (shown.value = threshold.valueAsNumber.toFixed(2));
  threshold.onchange = followThreshold;
}
