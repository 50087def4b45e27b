// Replaces each formula that `prose` has marked by MathML, which the server makes from its LaTeX.
const trees = new Map();

function mathNode([tag, attributes, content]) {
  const node = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (tag === "menclose") node.style.cssText = "border: 1px solid; padding: 0.15em";
  node.append(...(Array.isArray(content) ? content.map(mathNode) : [content]));
  return node;
}

async function typeset(root, post) {
  const formulas = [...root.querySelectorAll("[data-latex]")];
  const unknown = [...new Set(formulas.map((node) => node.dataset.latex))].filter((latex) => !trees.has(latex));
  while (unknown.length) {
    const batch = unknown.splice(0, 100);
    const found = await post("formulas", batch).then((reply) => reply.json(), () => null);
    if (!Array.isArray(found)) break; // they stay as they were written
    batch.forEach((latex, index) => trees.set(latex, found[index]));
  }
  for (const node of formulas) {
    const tree = trees.get(node.dataset.latex);
    if (!tree) continue;
    node.replaceChildren(mathNode(tree));
    delete node.dataset.latex;
  }
}
