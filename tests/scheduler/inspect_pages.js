// Uses each framed page as a person would, then replaces the document with what it saw.

function overlap(a, b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

const area = (element) => element.getBoundingClientRect();
const nameOf = (group) => group.querySelector("title").textContent.split("\n")[0].split("  ")[0];
const click = (element) => element.dispatchEvent(new MouseEvent("click", { bubbles: true }));

function inspect(page) {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const plan = () => page.querySelector(".choice[open] .plan") ?? page.querySelector(".plan");
  const graph = () => plan().querySelector(".graph");
  const named = (selector, text, root) => all(selector, root).find((e) => e.textContent === text);
  const inView = (element, pane) => overlap(area(element), area(element.closest(pane)));
  const rows = () => all(".lead tbody td:first-child").map((cell) => cell.textContent);
  const selection = () => ({
    row: all(".lead .selected").find((row) => inView(row, ".lead"))?.cells[0].textContent,
    spans: all(".span.selected").map((span) => span.textContent),
    boxes: all(".node.selected", graph()).filter((box) => inView(box, ".canvas")).map(nameOf),
    inspector: plan().querySelector(".inspector h3").textContent,
    plan: page.querySelector("select")?.value,
  });
  const nodes = all(".node", graph());
  const last = nodes.at(-1);
  const boxes = all("rect", graph()).map(area);
  const labels = all("text", graph());
  const boxOf = (label) => label.parentNode.querySelector("rect");
  const blue = (node) => parseInt(node.querySelector("rect").getAttribute("fill").slice(5), 16);

  const seen = {
    title: page.title,
    scripts: all("script").length,
    links: all("[src], [href]").map((e) => e.getAttribute("src") ?? e.getAttribute("href")),
    nodes: nodes.map(nameOf),
    darkest: nameOf(nodes.reduce((a, b) => (blue(b) < blue(a) ? b : a))),
    overflowingLabels: labels.filter((l) => area(l).width > area(boxOf(l)).width).length,
    overlappingBoxes: boxes.filter((a) => boxes.some((b) => a !== b && overlap(a, b))).length,
    smallestLabel: Math.min(...labels.map((label) => area(label).height)),
    buffers: all(".buffer rect", plan()).map((rect) => area(rect).toJSON()),
    lanes: all(".names .lane").map((label) => label.textContent),
    criticalSpans: all(".span.critical").map((span) => span.textContent),
    overview: all(".overview").length > 0,
    lastVisibleAtFirst: inView(last, ".canvas"),
    rows: rows(),
    badRow: page.querySelector("tr.bad td")?.textContent,
    badBoxes: all(".node.bad", graph()).map(nameOf),
    opening: selection(),
  };

  if (page.defaultView.name === "step") {
    click(named("button", "Unfold", plan()));
    seen.unfolded = selection();
    seen.longEdges = all(".far", graph()).length;
    click(named("button", "Fold", plan()));
    click(named(".span", "n1.0"));
    seen.bySpan = selection();
    named(".lead td", "layer3").scrollIntoView();
    click(named(".lead td", "layer3"));
    seen.byRow = selection();
    last.scrollIntoView();
    click(last);
    seen.byBox = selection();

    for (const [key, heading] of [["byName", "layer"], ["byRate", "GFLOP/s"], ["byRateAgain", "GFLOP/s"]]) {
      click(named(".lead th", heading));
      seen[key] = rows();
    }
    const growth = (element, act) => {
      const before = area(element).width;
      act();
      return area(element).width / before;
    };
    const span = named(".span", "data7"), plus = named(".timeline button", "+");
    const wheel = new WheelEvent("wheel", { ctrlKey: true, deltaY: -100, bubbles: true });
    seen.ticksBefore = page.querySelector(".axis").textContent;
    seen.zooms = {
      timeline: growth(span, () => [plus, plus].forEach(click)),
      wheel: growth(span, () => span.dispatchEvent(wheel)),
      graph: growth(graph(), () => click(named("button", "−", plan()))),
    };
    seen.ticksAfter = page.querySelector(".axis").textContent;
  }

  const critical = plan().querySelector(".node.critical");
  if (critical) click(critical);
  seen.selectedCriticalOutline = critical && getComputedStyle(critical.querySelector("rect")).stroke;

  click(last);
  seen.clicked = selection().inspector;
  seen.inspector = plan().querySelector(".inspector").textContent;
  seen.selectedBuffers = all(".buffer.selected", plan()).map(nameOf);

  const search = plan().querySelector("input");
  search.value = nameOf(last).toUpperCase();
  search.dispatchEvent(new Event("input"));
  seen.lastVisibleAfterSearch = inView(last, ".canvas");
  return seen;
}

addEventListener("load", () => {
  const frames = [...document.querySelectorAll("iframe")];
  const seen = frames.map((frame) => [frame.name, inspect(frame.contentDocument)]);
  const output = document.createElement("output");
  output.textContent = JSON.stringify(Object.fromEntries(seen));
  document.documentElement.replaceChildren(output);
});
