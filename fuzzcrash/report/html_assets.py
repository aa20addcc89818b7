"""The style sheet and the script of the HTML report."""

STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; }
svg { width: 25rem; max-width: 100%; }
h1 { margin: 0; font-size: 1.5rem; }
form { display: flex; flex-wrap: wrap; gap: .6rem; align-items: center; margin: 1rem 0; }
input, select, button { font: inherit; padding: .25rem .5rem; }
input { flex: 1; min-width: 10rem; }
details { border-top: 1px solid var(--line); }
summary { display: flex; gap: .8rem; align-items: baseline; padding: .45rem 0; cursor: pointer; }
summary span { overflow-wrap: anywhere; }
summary:hover { background: var(--soft); }
summary code, .badge, .state { flex: none; }
.state { margin-left: auto; opacity: .7; }
.badge { width: 4.4rem; text-align: center; border-radius: .3rem; font-size: .85rem; color: #fff; background: #5f6672; }
.high { background: #b3261e; } .medium { background: #9a5b00; }
.family > details { margin-left: 1.6rem; }
.family > summary code { text-decoration: underline dotted; }
main > details { content-visibility: auto; contain-intrinsic-size: auto 2.4rem; }
small { display: block; opacity: .75; }
li { margin: .4rem 0; overflow-wrap: anywhere; }
@media (max-width: 40rem) {
  summary { flex-wrap: wrap; gap: .2rem .8rem; }
  summary .title { order: 1; width: 100%; }
  dl { grid-template-columns: 1fr !important; }
  .family > details { margin-left: .6rem; }
}
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1rem; }
dt { opacity: .7; } dd { margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin-top: 2rem; }
.scroll { max-height: 24rem; overflow: auto; }
th, td { text-align: left; vertical-align: top; padding: .15rem 1rem .15rem 0; border-top: 1px solid var(--line); }
td:nth-child(2) { white-space: nowrap; }
pre { background: var(--soft); padding: .7rem; overflow-x: auto; font-size: .85rem; }
"""
SCRIPT = """
const form = document.querySelector("form"), selects = [...form.querySelectorAll("select")];
const findings = [...document.querySelectorAll(".finding")].map(node => ({node, text: node.textContent.toLowerCase()}));
const families = [...document.querySelectorAll(".family")];
function filter() {
  const words = form.elements.search.value.toLowerCase().split(/\\s+/), chosen = selects.filter(s => s.value);
  const showing = new Set();
  let count = 0;
  for (const {node, text} of findings) {
    const shown = chosen.every(s => node.dataset[s.name] === s.value) && words.every(word => text.includes(word));
    if (node.hidden === shown) node.hidden = !shown;
    if (shown) { count++; showing.add(node.parentElement); }
  }
  for (const family of families) {
    family.hidden = !showing.has(family);
    if (words.join("") && count <= 50) family.open = true;
  }
  form.elements.shown.value = count + " shown";
}
for (const link of document.querySelectorAll("li a")) link.addEventListener("click", () => {
  form.reset();
  filter();
  document.getElementById(link.hash.slice(1)).open = true;
});
for (const kind of ["input", "change"]) form.addEventListener(kind, filter);
form.addEventListener("submit", event => event.preventDefault());
for (const button of document.querySelectorAll("button")) button.addEventListener("click", async () => {
  const code = button.nextElementSibling;
  getSelection().selectAllChildren(code);
  try { await navigator.clipboard.writeText(code.textContent); button.textContent = "Copied"; }
  catch { button.textContent = document.execCommand("copy") ? "Copied" : "Selected: press Ctrl-C"; }
});
filter();
"""
