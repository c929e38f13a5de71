// Uses each framed page as a person would, then replaces the document with what it saw.

function overlap(a, b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

function inspect(page) {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const area = (element) => element.getBoundingClientRect();
  const nameOf = (group) => group.querySelector("title").textContent.split("\n")[0];
  const plan = page.querySelector(".plan");
  const nodes = all(".graph .node", plan);
  const last = nodes.at(-1);
  const lastVisible = () => overlap(area(last), area(plan.querySelector(".canvas")));
  const boxes = all(".graph rect").map(area);
  const labels = all(".graph text");
  const boxOf = (label) => label.parentNode.querySelector("rect");

  const seen = {
    title: page.title,
    scripts: all("script").length,
    links: all("[src], [href]").map((e) => e.getAttribute("src") ?? e.getAttribute("href")),
    nodes: nodes.map(nameOf),
    overflowingLabels: labels.filter((l) => area(l).width > area(boxOf(l)).width).length,
    overlappingBoxes: boxes.filter((a) => boxes.some((b) => a !== b && overlap(a, b))).length,
    smallestLabel: Math.min(...labels.map((label) => area(label).height)),
    buffers: all(".buffer rect", plan).map((rect) => area(rect).toJSON()),
    lanes: all(".graphconv > .chart .left").map((label) => label.textContent),
    criticalSpans: all(".span.critical").map(nameOf),
    overview: all(".overview").length > 0,
    lastVisibleAtFirst: lastVisible(),
  };

  const critical = plan.querySelector(".node.critical");
  critical?.dispatchEvent(new MouseEvent("click"));
  seen.selectedCriticalOutline = critical && getComputedStyle(critical.querySelector("rect")).stroke;

  last.dispatchEvent(new MouseEvent("click"));
  seen.clicked = plan.querySelector(".inspector h3").textContent;
  seen.inspector = plan.querySelector(".inspector").textContent;
  seen.selectedBuffers = all(".buffer.selected", plan).map(nameOf);

  const search = plan.querySelector("input");
  search.value = nameOf(last).toUpperCase();
  search.dispatchEvent(new Event("input"));
  seen.lastVisibleAfterSearch = lastVisible();
  return seen;
}

addEventListener("load", () => {
  const frames = [...document.querySelectorAll("iframe")];
  const seen = frames.map((frame) => [frame.name, inspect(frame.contentDocument)]);
  const output = document.createElement("output");
  output.textContent = JSON.stringify(Object.fromEntries(seen));
  document.documentElement.replaceChildren(output);
});
