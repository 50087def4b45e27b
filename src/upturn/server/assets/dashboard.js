// What upturn has done for the chosen model, from /holdout.
const [summary, chart, details] = ["summary", "chart", "details"].map((id) => document.getElementById(id));
const percent = (share) => `${(100 * share).toFixed(Math.abs(share) < 0.1 ? 1 : 0)}%`;
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const between = ({ low, high }, show) => `(${show(low)} to ${show(high)})`;
const negated = ({ mean, low, high }) => ({ mean: -mean, low: -high, high: -low });

function sentence(found) {
  const { tokens_saved: saved, changed, difference } = found;
  if (!found.requests) return "No request has been answered yet.";
  const done = [];
  if (saved) {
    const [verb, size, what] = saved.mean < 0 ? ["cost", negated(saved), "more tokens"] : ["saved", saved, "of the tokens"];
    done.push(`${verb} ${percent(size.mean)} ${what} ${between(size, percent)}`);
  }
  if (changed) done.push(`changed ${percent(changed.mean)} of the answers ${between(changed, percent)}`);
  if (found.watching && done.length) done.splice(0, 2, `only watched, and would have ${done.join(" and ")}`);
  if (!done.length && difference.tokens) {
    const [size, way] = difference.tokens.mean < 0 ? [negated(difference.tokens), "fewer"] : [difference.tokens, "more"];
    done.push(`took ${Math.round(size.mean)} ${way} tokens a request ${between(size, Math.round)} than one plain response`);
  }
  const untold = done.length ? "" : found.share ? " There are too few requests yet to tell what it saves." : " None is held out, so it cannot tell what it saves.";
  done.push(`rescued ${counted(found.rescued, "reply", "replies")}`);
  return `Over ${counted(found.requests, "request")}, upturn ${done.join(", ")} and ended ${counted(found.loops, "loop")}.${untold}`;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function plot({ curve, threshold, tolerance }) {
  const now = curve.find((point) => point.threshold === threshold) ?? { changed: 0, tokens_saved: 0 };
  const right = Math.max(4 * tolerance, 1.3 * now.changed, 0.01);
  const points = curve.filter((point) => point.changed <= right);
  const savings = points.map((point) => point.tokens_saved);
  const [bottom, top] = [Math.min(0, ...savings), Math.ceil(10 * Math.max(0.05, ...savings)) / 10];
  const x = (changed) => 56 + (270 * changed) / right;
  const y = (saved) => 160 - (140 * (saved - bottom)) / (top - bottom);
  const label = (at, down, anchor, text, more) => shape("text", { x: at, y: down, "text-anchor": anchor, ...more }, text);
  return shape("svg", { viewBox: "0 0 345 200", role: "img", "aria-label": "Tokens saved against answers changed, at each threshold" },
    shape("path", { class: "axis", d: "M56 20V160H326" }),
    shape("line", { class: "limit", x1: x(tolerance), x2: x(tolerance), y1: 20, y2: 160 }),
    shape("polyline", { class: "curve", points: points.map((p) => `${x(p.changed)},${y(p.tokens_saved)}`).join(" ") }),
    shape("circle", { class: "now", cx: x(now.changed), cy: y(now.tokens_saved), r: 5 }),
    label(x(now.changed) + 8, y(now.tokens_saved) + (now.tokens_saved > top / 4 ? 16 : -8), "start", "now"),
    label(x(tolerance), 13, "middle", "tolerance"),
    ...[0, right / 2, right].map((share) => label(x(share), 176, "middle", percent(share))),
    ...[0, top / 2, top].map((share) => label(50, y(share) + 4, "end", percent(share))),
    label(191, 195, "middle", "Answers changed"),
    label(-90, 11, "middle", "Tokens saved", { transform: "rotate(-90)" }));
}

function notes(found) {
  const held = found.holdout.requests, isTuned = found.curve.length > 0;
  const stops = found.threshold === null ? "It does not stop early now" : `It stops at an evidence of ${found.threshold}`;
  return [
    isTuned && `${stops}, to change at most ${percent(found.tolerance)} of the answers. The curve shows what every threshold would have done to recent requests.`,
    found.share > 0 && `${percent(found.share)} of requests are now held out, and never stopped early: ${held.toLocaleString("en")} so far. Savings are net of probes, and brackets hold 95% intervals.`,
    "A reply is rescued when its thinking was ended at a budget, and the model answered.",
    found.upstream?.length > 0 && `With this upstream: ${found.upstream.join(" ")}`,
  ].filter(Boolean);
}

async function fetched(route) {
  const reply = await fetch(route, { headers: authorized() }).catch(() => null);
  if (!reply) throw new Refusal("The server is not answering.");
  if (reply.status === 401) throw new Refusal(key.value ? WRONG_KEY : "Enter the API key to see what upturn has done.");
  return reply.ok ? reply.json() : null;
}

async function showDashboard() {
  try {
    if (!model.options.length) {
      const [listed, busiest] = await Promise.all([fetched("v1/models"), fetched("holdout")]);
      model.replaceChildren(...(listed?.data ?? []).map(({ id }) => new Option(id, id, false, id === busiest.model)));
    }
    const found = await fetched(`holdout?${new URLSearchParams(model.value ? { model: model.value } : {})}`);
    summary.textContent = sentence(found ?? {});
    details.replaceChildren(...(found ? notes(found) : []).map((text) => element("div", "detail", text)));
    chart.hidden = !(found?.changed && found.curve.length);
    if (!chart.hidden) chart.replaceChildren(plot(found));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    summary.textContent = error.message;
  }
}

key.onchange = model.onchange = showDashboard;
showDashboard();
setInterval(showDashboard, 5000);
