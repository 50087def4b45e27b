// Shows one response. All text goes in as text nodes, never as markup.
const BRACED = String.raw`\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}`;
const FORMULA = new RegExp([
  String.raw`\$\$([^$]{1,1900})\$\$`,
  String.raw`\\\[([^]{1,1900}?)\\\]`,
  String.raw`\\\((.{1,1900}?)\\\)`,
  String.raw`\$(?!\s)([^$\n]{1,1900})(?<!\s)\$(?!\d)`,
  String.raw`(\\boxed${BRACED})`,
  String.raw`\d[\d .,()]{0,40}[-+*/×÷=^][-+*/×÷=^\d .,()]{0,200}\d`,
].join("|"), "g");
const ENDINGS = { finished: "finished", cut_off: "truncated by the budget", stopped: "stopped early", forced: "asked for" };
const REASONS = {
  finished: "the model finished",
  sure: "the model was sure of its answer",
  budget: "the thinking reached its budget",
  loop: "the thinking was going in circles",
  confident: "a probe was confident",
  stable: "several probes agreed",
  voted: "all samples have voted",
  agreed: "enough samples agree",
  no_answer: "it has no short answer to judge",
  no_short_answer: "the model finished",
  holdout: "it was held out, and got one plain response",
  gate_passed: "its score is not below the threshold",
  policy_kept: "no action promises more",
  correction_rejected: "the gate trusts the correction even less",
};
const why = (reason) => REASONS[reason] ?? reason?.replaceAll("_", " ");

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const isProse = (latex) => /\p{L}{2,} \p{L}{2,}|^\d[\d.,]* \p{L}{2,}/u.test(latex.replace(/\\[a-z]+(?:\{[^{}]*\})?/gi, "\\"));

// Each formula reads left to right, also inside Arabic or Hebrew.
function prose(text) {
  const parts = [];
  let start = 0;
  for (const match of text.matchAll(FORMULA)) {
    const formula = element("span", "formula", match[0]);
    const latex = match.slice(1).find(Boolean);
    if (match[4] && isProse(latex)) continue; // two prices
    if (latex && latex.length <= 2000) formula.dataset.latex = latex;
    parts.push(text.slice(start, match.index), formula);
    start = match.index + match[0].length;
  }
  return [...parts, text.slice(start)];
}

function passage(className, label, ...children) {
  const text = element("div", `passage ${className}`, ...children);
  text.tabIndex = 0; // a long one scrolls
  return Object.assign(element("details", "", element("summary", "", label), text), { open: true });
}

// Offsets count code points, which a JavaScript string does not.
function withMarks(text, marks, droppedFrom = Infinity) {
  const characters = [...text];
  const offsets = [0, ...marks.map((mark) => mark.character), droppedFrom].filter(Number.isFinite);
  return [...new Set(offsets)].sort((a, b) => a - b).flatMap((offset, index, all) => [
    ...marks.filter((mark) => mark.character === offset).map((mark) => mark.node),
    offset >= droppedFrom
      ? element("del", "dropped", ...prose(characters.slice(offset, all[index + 1]).join("")))
      : element("span", "", ...prose(characters.slice(offset, all[index + 1]).join(""))),
  ]);
}

function probeText(probe) {
  const sure = probe.confidence === null ? "" : `, ${(100 * probe.confidence).toFixed(1)}% sure`;
  return `token ${probe.at}: ${probe.answer ?? "no answer"}${sure}`;
}

function checkText({ check }) {
  return typeof check === "number" ? ` · asked if right: ${(100 * check).toFixed(1)}% yes` : "";
}

function probeMark(probe) {
  return { character: probe.character, node: element("span", "boundary probe", `Probe at ${probeText(probe)}`) };
}

function candidateViews(trace, allOpen) {
  return trace.candidates.flatMap((candidate, index) => {
    const probes = trace.probes.filter((probe) => probe.candidate === index);
    const forced = candidate.ending === "forced";
    const kind = forced ? "Answer from the last probe" : candidate.action === "reply" ? "The model's reply"
      : candidate.action !== "draft" ? `After ${candidate.action}`
      : candidate.thinking ? "With thinking" : "Without thinking";
    const label = `${index + 1}. ${kind}: ${candidate.answer ?? "no answer"} · ${candidate.tokens} tokens`
      + (forced ? "" : `, ${ENDINGS[candidate.ending]}`) + checkText(candidate) + (candidate.chosen ? " · returned" : "");
    const parts = withMarks(forced ? `\\boxed{${candidate.answer}}` : candidate.text ?? "", probes.map(probeMark));
    if (["stopped", "cut_off"].includes(candidate.ending)) {
      parts.push(element("span", "boundary chosen stop", `${ENDINGS[candidate.ending]} here`));
    }
    const view = passage(candidate.chosen ? "candidate ending" : "candidate", label, ...parts);
    view.open = allOpen || candidate.chosen || (probes.length > 0 && trace.candidates[index + 1]?.chosen);
    const listed = element("p", "note probes", `Its probes, at ${probes.map(probeText).join("; ")}.`);
    if (probes.length) view.append(listed);
    return view;
  });
}

function firstResponse(trace, onAction) {
  const shown = trace.rounds.findLast((round) => round.accepted) ?? trace.rounds[0];
  const droppedFrom = shown?.accepted ? [...shown.kept_text].length : Infinity;
  const marks = trace.options.map((option) => {
    const round = trace.rounds.findIndex((r) => r.action === option.action && r.cut === option.cut);
    const label = `${option.action} ${Math.round(100 * option.value)}%${round < 0 ? "" : ` → ending ${round + 1}`}`;
    const node = element(onAction ? "button" : "span", round < 0 ? "boundary" : "boundary chosen", label);
    if (onAction) node.onclick = () => onAction(option);
    return { character: option.character, node };
  });
  const parts = withMarks(shown ? shown.kept_text + shown.dropped_text : trace.text, marks, droppedFrom);
  const truncated = trace.original_finish_reason === "length";
  if (truncated) parts.push(element("span", "boundary chosen stop", `${ENDINGS.cut_off} here`));
  const notes = [truncated && ENDINGS.cut_off, shown?.accepted && "the struck-out part was dropped"];
  return passage("first", ["First response", ...notes].filter(Boolean).join(" · "), ...parts);
}

function roundViews(trace) {
  return trace.rounds.flatMap((round, index) => {
    const label = [
      `Ending ${index + 1}, after ${round.action} at token ${round.cut}: ${round.answer ?? "no answer"}`,
      round.gate_score !== null && `gate score ${round.gate_score.toFixed(2)}`,
      trace.candidates?.[index + 1]?.ending === "cut_off" && ENDINGS.cut_off,
      !round.accepted && "rejected",
    ];
    return [
      ...(round.turn_text ? [passage("inserted", "Inserted", round.turn_text)] : []),
      passage(round.accepted ? "ending" : "ending rejected", label.filter(Boolean).join(" · "), ...prose(round.suffix_text)),
    ];
  });
}

// With `onAction`, each option's label is a button that calls it with that option.
function renderTrace(trace, onAction) {
  const views = trace.corrects ? [firstResponse(trace, onAction), ...roundViews(trace)] : candidateViews(trace, Boolean(onAction));
  return element("div", "", ...views);
}

// A long passage opens at the place where it was cut or stopped.
function showEnds(root) {
  for (const box of root.querySelectorAll(".passage")) {
    const scroll = () => {
      const mark = box.querySelector(".boundary.chosen");
      if (mark) box.scrollTop += mark.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
    };
    scroll();
    box.parentNode.ontoggle = scroll;
  }
}
