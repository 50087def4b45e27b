const [form, question, threshold, shown, effort, key, status, view, proof] =
  ["form", "question", "threshold", "shown", "effort", "key", "status", "view", "proof"].map((id) => document.getElementById(id));
let asked = null; // the question, its seed, and the results of its draft so far
let running = null;

class Refusal extends Error {}

const authorized = () => ({ Authorization: `Bearer ${key.value}` });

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
  const block = passage("draft", `Trace ${number}, being written`, paragraph);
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
  const cost = `${trace.usage.generated_tokens} tokens`;
  const cutOff = trace.finish_reason === "length" ? " The text is truncated by the budget." : "";
  const answer = trace.answer === null ? "No short answer." : `Answer: ${trace.answer}.`;
  if (trace.strategy !== "correct") {
    const sure = trace.confidence === null ? "" : ` Confidence ${trace.confidence.toFixed(2)}.`;
    return `${answer} Stopped after ${cost}, as ${why(trace.reason ?? "finished")}.${sure}${cutOff}`;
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
  typeset(view, post);
}

async function ask(options = {}) {
  running?.abort();
  const own = (running = new AbortController());
  const limit = threshold?.valueAsNumber;
  const writers = new Map();
  let result = null;
  view.replaceChildren();
  view.hidden = false;
  say("Writing…");
  try {
    const upturn = { threshold: limit, events: true, trace: true, ...options };
    const body = { messages: [{ role: "user", content: asked.text }], seed: asked.seed, stream: true, upturn };
    const response = await post("v1/chat/completions", { ...body, reasoning_effort: effort?.value || null }, own.signal);
    if (!response.ok) throw new Refusal((await response.json()).error.message);
    for await (const event of events(response)) {
      if (event.error) throw new Refusal(event.error.message);
      result = event.upturn ?? result;
      const told = event.upturn_event;
      if (!told) continue;
      if (!writers.has(told.trace)) writers.set(told.trace, liveTrace(writers.size + 1));
      writers.get(told.trace)(told);
    }
    if (!result) throw new Error();
  } catch (error) {
    if (own.signal.aborted) return;
    running = null;
    const cause = error instanceof Refusal ? error.message : "The server stopped answering.";
    for (const label of view.querySelectorAll("summary")) label.textContent = label.textContent.replace("being written", "incomplete");
    view.hidden = !writers.size;
    return say(cause + (writers.size ? " The draft below is incomplete." : ""), true);
  }
  running = null;
  asked.results.push({ limit, options, result });
  show(result);
  if (threshold && !sameDecisions(result, limit)) followThreshold();
  showProof();
}

// The same seed gives the same endings, so that only the decision can change.
function judgeAgain(options) {
  ask({ draft_ids: asked.results[0].result.original_ids, ...options });
}

function sameDecisions(result, limit) {
  const scores = [result.gate_score, ...result.rounds.slice(0, -1).map((round) => round.gate_score)];
  return scores.every((score) => score === null || score < limit === score < threshold.valueAsNumber);
}

function followThreshold() {
  if (!asked?.results.length || running) return; // the answer under way looks again when it ends
  const known = asked.results.find((each) => !each.options.action && sameDecisions(each.result, each.limit));
  if (known) show(known.result);
  else judgeAgain({});
}

async function showProof() {
  const reply = proof && await fetch("holdout", { headers: authorized() }).catch(() => null);
  if (!reply?.ok) return;
  const found = await reply.json();
  const row = (tag, ...cells) => element("tr", "", ...cells.map((cell) => element(tag, "", String(cell))));
  const figure = (value) => value?.toFixed(1) ?? "";
  const group = (name, g) => row("td", name, g.requests, g.unfinished, figure(g.tokens), figure(g.seconds));
  const gap = (d) => (d ? `${figure(d.mean)} [${figure(d.low)}, ${figure(d.high)}]` : "too few requests");
  proof.replaceChildren(
    row("th", "", "Requests", "Left or failed", "Mean tokens", "Mean seconds"),
    group("The strategy", found.strategy),
    group("One plain response", found.holdout),
    row("td", "Difference", "", "", gap(found.difference.tokens), gap(found.difference.seconds)),
  );
}

form.onsubmit = (event) => {
  event.preventDefault();
  asked = { text: question.value, seed: Math.floor(Math.random() * 2 ** 31), results: [] };
  ask();
};
if (effort) effort.onchange = () => asked && ask();
if (threshold) {
  threshold.oninput = onpageshow = () => (shown.value = threshold.valueAsNumber.toFixed(2));
  threshold.onchange = followThreshold;
}
key.onchange = showProof;
showProof();
if (proof) setInterval(showProof, 5000);
