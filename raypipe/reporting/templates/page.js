"use strict";

// Whatever comes from the data goes in as text nodes, never as markup.
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function table(heads, rows) {
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  const body = element("tbody", ...rows.map((cells) => row("td", cells)));
  const box = element("div", element("table", element("thead", row("th", heads)), body));
  box.className = "scroll";
  return box;
}

function caption(text) {
  const node = element("p", text);
  node.className = "caption";
  return node;
}

function chip([label, colour]) {
  const square = element("span", "■");
  square.style.color = colour;
  return element("span", square, " ", label);
}

function explained(term, meaning) {
  return element("span", term, element("small", meaning));
}

function showSample(data, sample) {
  const { names, clusters, fields, reasons, unexplained } = data.samples;
  const subtype = data.subtypes[clusters[sample]];
  const facts = fields
    .filter(([, , values]) => values[sample] !== null)
    .map(([title, meaning, values]) => {
      const value = values[sample];
      return [explained(title, meaning), value === true ? "yes" : value === false ? "no" : value];
    });
  const own = reasons.map(({ sample: owners, names, name, value }) =>
    owners.flatMap((owner, row) => (owner === sample ? [[names[name[row]], value[row]]] : [])),
  );
  const largest = Math.max(1e-9, ...own.flat().map(([, value]) => Math.abs(value)));
  const tables = own.map((rows, i) => {
    const cells = rows.map(([name, value]) => {
      const bar = element("span");
      bar.className = "bar";
      bar.style.width = `${(60 * Math.abs(value)) / largest}px`;
      bar.style.background = value > 0 ? subtype[1] : "#bbb";
      return [name, value.toFixed(4), bar];
    });
    return rows.length ? table([reasons[i].title, "Part of the margin", ""], cells) : "";
  });
  const key =
    "A coloured bar speaks for this sample's subtype, and a grey one for the closest other. All " +
    "bars share one scale. A pathway or factor is a score that sums up many features; a " +
    "feature's level is against the cohort's mean.";
  return [
    element("h3", names[sample], " ", chip(subtype)),
    table(["This sample", ""], facts),
    ...tables,
    own.flat().length ? caption(key) : "",
    unexplained ? caption("Its reasons are in patient_scores.tsv and patient_features.tsv.") : "",
  ];
}

// A gene or a gene set: a row for each subtype, and a column for each assay.
function showDirections(data, assays, name, meaning) {
  const found = assays.map((assay) => assay.names.indexOf(name));
  const heads = assays.map(({ assay, details }, i) => explained(assay, details?.[found[i]] ?? ""));
  const rows = data.order.map((cluster, column) => [
    chip(data.subtypes[cluster]),
    ...assays.map(({ signs, words, absent }, i) => {
      const sign = signs[found[i] * data.order.length + column];
      if (found[i] < 0) return absent;
      return "+-".includes(sign) ? element("b", words[sign]) : words[sign];
    }),
  ]);
  return [element("h3", name), table(["Against all others", ...heads], rows), caption(meaning)];
}

const OF_A_GENE =
  "A direction needs a moderated t-test with q < 0.05. Where the assay helped to form the " +
  "clusters, it describes them and tests nothing. Of a gene with several features, the one that " +
  "differs most is shown.";
const OF_A_SET =
  "A direction needs a difference in the mean of the set's features beyond that of random sets.";

function lookUp(box) {
  const data = JSON.parse(box.querySelector("script").textContent);
  const [input, hits, found] = ["input", "#hits", "#found"].map((name) => box.querySelector(name));
  const folded = (name) => name.toLowerCase().replace(/[\s_]+/g, " ").trim();
  let entries;

  // Each entry has its name, its kind, every spelling that finds it, and what to show.
  function index() {
    const samples = (data.samples?.names ?? []).map((name, sample) => ({
      name,
      kind: "sample",
      keys: [folded(name)],
      show: () => showSample(data, sample),
    }));
    const [spellings, owners] = data.samples?.spellings ?? [[], []];
    spellings.forEach((name, i) => samples[owners[i]].keys.push(folded(name)));
    const named = (assays, kind, meaning) => {
      const byName = new Map();
      for (const { names, details } of assays)
        names.forEach((name, i) => {
          const show = () => showDirections(data, assays, name, meaning);
          if (!byName.has(name)) byName.set(name, { name, kind, keys: [folded(name)], show });
          if (kind === "gene" && details?.[i]) byName.get(name).keys.push(folded(details[i]));
        });
      return [...byName.values()];
    };
    return samples.concat(named(data.genes, "gene", OF_A_GENE), named(data.sets, "pathway", OF_A_SET));
  }

  function search() {
    const typed = folded(input.value);
    hits.replaceChildren();
    found.replaceChildren();
    if (!typed) return;
    entries ??= index();
    const partly = entries.filter(({ keys }) => keys.some((key) => key.includes(typed)));
    const exact = partly.filter(({ keys }) => keys.includes(typed));
    const matching = [...new Set([...exact, ...partly])];
    const buttons = matching.slice(0, 10).map(({ name, kind, show }) => {
      const button = element("button", name, " ", element("i", kind));
      button.addEventListener("click", () => found.replaceChildren(...show()));
      return button;
    });
    hits.append(...buttons, matching.length > 10 ? `and ${matching.length - 10} more` : "");
    // TP53 may be part of a pathway's name and yet be no gene of this study.
    const more = data.genes.length ? " As a gene, it is not measured." : "";
    if (!exact.length && !(matching.length === 1 && matching[0].kind === "sample")) {
      const none = `No ${box.dataset.finds} has ${matching.length ? "exactly this" : "such a"} name.`;
      hits.append(caption(none + more));
    }
    const best = exact.find(({ name }) => name === input.value) ?? exact[0];
    if (best || matching.length === 1) found.replaceChildren(...(best ?? matching[0]).show());
  }

  input.addEventListener("input", search);
}

document.querySelectorAll("#search").forEach(lookUp);

// A link opens the folded section that it leads to. On a phone the menu then closes.
const menu = document.querySelector("nav details");
const narrow = matchMedia("screen and (max-width: 800px)");

function follow(id) {
  const target = document.getElementById(id);
  const fold = target?.querySelector(":scope > details:only-child") ?? target?.closest("details");
  if (fold) fold.open = true;
  menu.open = !narrow.matches;
  target?.scrollIntoView();
}

for (const link of menu.querySelectorAll("a"))
  link.addEventListener("click", () => follow(link.hash.slice(1)));
narrow.addEventListener("change", () => (menu.open = !narrow.matches));
follow(location.hash.slice(1));

for (const button of document.querySelectorAll("button[data-file]")) {
  button.addEventListener("click", () => {
    const svg = new XMLSerializer().serializeToString(button.closest("figure").querySelector("svg"));
    const link = element("a");
    link.href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
    link.download = button.dataset.file;
    link.click();
  });
}

addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
});
