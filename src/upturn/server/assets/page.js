const [form, question, threshold, shown, key, status, view] = ["form", "question", "threshold", "shown", "key", "status", "view"]
  .map((id) => document.getElementById(id));
let asked = null; // the question, and the token IDs of its draft
let running = new AbortController();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const blocks = (unread + part.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) if (block.startsWith("data: {")) yield JSON.parse(block.slice(6));
  }
}

function finish(text, trace) {
  asked = { text, draft_ids: trace.original_ids };
  const outcome = trace.corrected
    ? `Corrected at token ${trace.cut}: ${trace.original_answer ?? "no answer"} became ${trace.answer ?? "no answer"}.`
    : `Kept: ${(trace.reason ?? "one response").replaceAll("_", " ")}.`;
  const label = trace.strategy === "correct" ? "Gate score" : "Confidence";
  status.textContent = (trace.gate_score === null ? "" : `${label} ${trace.gate_score.toFixed(2)}. `) + outcome;
  view.replaceChildren(renderTrace(trace, (cut) => ask(text, { draft_ids: asked.draft_ids, cut })));
}

async function ask(text, options = {}) {
  running.abort();
  running = new AbortController();
  const live = { reasoning_content: passage("draft", "Draft"), content: passage("ending", "Answer") };
  if (!options.draft_ids) {
    asked = null;
    view.replaceChildren();
  }
  status.textContent = "Writing…";
  try {
    const response = await fetch("v1/chat/completions", {
      method: "POST",
      signal: running.signal,
      headers: { "Content-Type": "application/json", Authorization: `Bearer ${key.value}` },
      body: JSON.stringify({
        messages: [{ role: "user", content: text }],
        stream: true,
        upturn: { threshold: threshold.valueAsNumber, stream_draft: true, trace: true, ...options },
      }),
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    view.hidden = false;
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      if (event.upturn) finish(text, event.upturn);
      for (const [channel, node] of Object.entries(live)) {
        const piece = event.choices[0].delta[channel];
        if (!piece) continue;
        if (!node.isConnected) view.append(node);
        node.append(piece);
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") status.textContent = error.message;
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  ask(question.value);
};
threshold.oninput = () => (shown.value = threshold.valueAsNumber.toFixed(2));
threshold.onchange = () => asked && ask(asked.text, { draft_ids: asked.draft_ids });
threshold.oninput();
