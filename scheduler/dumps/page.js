"use strict";
// Adds sorting, zooming, folding, search and one selection for all views. Names only move as text.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const numbers = (text) => text.split(" ").map(Number);
const planOf = (item) => Number(item.closest("[data-plan]").dataset.plan);

function create(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function setAttributes(target, attributes) {
  for (const [name, value] of Object.entries(attributes)) target.setAttribute(name, value);
}

// Scrolls only `pane`, where scrollIntoView would move the page too.
function reveal(pane, item, always) {
  const outer = pane.getBoundingClientRect(), inner = item.getBoundingClientRect();
  const x = (inner.left + inner.right - outer.left - outer.right) / 2;
  const y = (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  const isOutside = (offset, size) => always || Math.abs(offset) > 0.4 * size;
  const across = item.matches("tr") ? 0 : x * isOutside(x, outer.width);
  pane.scrollBy(across, y * isOutside(y, outer.height));
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], isNumber = heading.matches(".number");
  const isDown = heading.ariaSort ? heading.ariaSort === "ascending" : isNumber;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = isDown ? "descending" : "ascending";
  const byText = new Intl.Collator(undefined, { numeric: true }).compare;
  const order = (a, b) => (isNumber ? parseFloat(a) - parseFloat(b) : byText(a, b));
  const keyed = [...body.rows].map((row) => [row.cells[heading.cellIndex].textContent, row]);
  keyed.sort(([a], [b]) => !a - !b || (isDown ? order(b, a) : order(a, b))); // blanks come last
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
  heading.closest(".scroll").scrollTop = 0;
}

// Ctrl and the wheel, or a pinch, zoom about the pointer, and a drag pans. Returns the buttons.
function addZoom(pane, content, fitted, most, onZoom) {
  const resize = (width) => {
    content().style.width = `${Math.min(Math.max(width, fitted()), most())}px`;
    onZoom?.();
  };
  const zoom = (factor, x, y) => {
    const before = content().getBoundingClientRect();
    resize(before.width * factor);
    const after = content().getBoundingClientRect();
    pane.scrollBy(
      after.left + ((x - before.left) * after.width) / before.width - x,
      after.top + ((y - before.top) * after.height) / before.height - y,
    );
  };
  const button = (label, title, factor) => {
    const onclick = () => {
      const { left, top, width, height } = pane.getBoundingClientRect();
      zoom(factor, left + width / 2, top + height / 2);
      const selected = content().querySelector("[data-steps].selected");
      if (selected) reveal(pane, selected, true);
    };
    return create("button", { title, onclick }, label);
  };
  pane.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(2 ** -Math.max(-0.5, Math.min(event.deltaY / 60, 0.5)), event.clientX, event.clientY);
  });
  pane.addEventListener("mousemove", (event) => {
    if (event.buttons === 1 && event.target !== pane) pane.scrollBy(-event.movementX, -event.movementY);
  });
  const hint = ", or Ctrl and the wheel";
  return [button("+", `Zoom in${hint}`, 2), button("−", `Zoom out${hint}`, 0.5), button("Fit", "Zoom right out", 0)];
}

function enhanceTimeline(timeline) {
  const pane = timeline.querySelector(".pane"), track = pane.firstChild, axis = track.lastChild;
  const drawTicks = () => {
    const length = Number(track.dataset.ms), perPixel = length / track.offsetWidth;
    const power = 10 ** Math.floor(Math.log10(100 * perPixel));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= 100 * perPixel);
    const end = Math.min((pane.scrollLeft + pane.clientWidth) * perPixel, length);
    axis.replaceChildren();
    for (let tick = Math.floor((pane.scrollLeft * perPixel) / step); tick * step < end; tick++) {
      const style = `left: ${(100 * tick * step) / length}%`;
      axis.append(create("span", { style }, `${Number((tick * step).toPrecision(12))} ms`));
    }
  };
  const buttons = addZoom(pane, () => track, () => pane.clientWidth, () => 1.6e7, drawTicks);
  timeline.append(create("div", { className: "tools" }, ...buttons));
  pane.addEventListener("scroll", drawTicks);
}

// The whole graph in miniature, with a window that follows the canvas and can be dragged.
function makeOverview(canvas, graph) {
  const { width, height } = graph.viewBox.baseVal;
  const overview = document.createElementNS(graph.namespaceURI, "svg");
  const viewBox = graph.getAttribute("viewBox");
  setAttributes(overview, { class: "overview", viewBox, preserveAspectRatio: "none" });
  for (const box of all(".node rect", graph)) overview.append(box.cloneNode());
  const frame = overview.appendChild(document.createElementNS(graph.namespaceURI, "rect"));
  const scale = () => graph.getBoundingClientRect().width / width;
  overview.follow = () =>
    setAttributes(frame, {
      class: "window",
      x: canvas.scrollLeft / scale(),
      y: canvas.scrollTop / scale(),
      width: Math.min(canvas.clientWidth / scale(), width),
      height: Math.min(canvas.clientHeight / scale(), height),
    });
  overview.onpointerdown = overview.onpointermove = (event) => {
    if (!event.buttons) return;
    const area = overview.getBoundingClientRect();
    const x = ((event.clientX - area.left) / area.width) * width * scale();
    const y = ((event.clientY - area.top) / area.height) * height * scale();
    canvas.scrollTo(x - canvas.clientWidth / 2, y - canvas.clientHeight / 2);
  };
  return overview;
}

// A plan's graph, with its tools and inspector. Made when the plan is first shown.
class Viewer {
  constructor(plan) {
    this.number = planOf(plan);
    this.canvas = plan.querySelector(".canvas");
    this.sources = all(".source", plan);
    this.structs = all(".struct", plan);
    this.cards = [];
    for (const card of all(".card", plan)) {
      for (const step of numbers(card.dataset.nodes)) this.cards[step] = card;
    }
    this.steps = [0];
    const search = create("input", { type: "search", placeholder: "Find a layer, node or tensor" });
    search.oninput = () => this.find(search.value, 0);
    search.onkeydown = ({ key }) => key === "Enter" && this.find(search.value, this.steps.at(-1) + 1);
    this.fold = create("button", { className: "fold", hidden: this.canvas.children.length < 2 });
    this.fold.onclick = () => {
      this.canvas.append(this.graph);
      this.arrange();
      select(this.number, this.steps);
    };
    const natural = () => this.graph.viewBox.baseVal;
    const fitted = () => {
      const { width, height } = natural();
      return Math.min(width, this.canvas.clientWidth, (this.canvas.clientHeight * width) / height);
    };
    const follow = () => this.overview?.follow();
    const buttons = addZoom(this.canvas, () => this.graph, fitted, () => 2 * natural().width, follow);
    this.canvas.onscroll = follow;
    this.details = create("div");
    const tools = create("div", { className: "tools" }, search, ...buttons, this.fold);
    this.canvas.after(create("aside", { className: "inspector" }, tools, this.details));
    this.arrange();
  }

  get graph() {
    return this.canvas.firstChild;
  }

  arrange() {
    const { canvas, graph } = this, { width, height } = graph.viewBox.baseVal;
    this.fold.textContent = graph.matches(".folded") ? "Unfold" : "Fold";
    this.overview?.remove();
    const isLarge = height > 1.5 * canvas.clientHeight || width > 1.3 * canvas.clientWidth;
    this.overview = isLarge ? makeOverview(canvas, graph) : null;
    if (isLarge) canvas.before(this.overview);
    // Shrinking a little beats scrolling sideways; the type must stay legible.
    graph.style.width = `${Math.max(Math.min(width, canvas.clientWidth - 2), 0.85 * width)}px`;
    this.overview?.follow();
  }

  inspect(steps) {
    this.steps = steps;
    const [name, facts] = this.cards[steps[0]].children, body = facts.cloneNode(true);
    for (const launch of all(".launch", body)) {
      launch.open = steps.length === 1 && steps[0] === Number(launch.dataset.node);
      launch.append(this.sources[launch.dataset.program].cloneNode(true));
    }
    for (const item of all("[data-struct]", body)) {
      item.replaceChildren(this.structs[item.dataset.struct].cloneNode(true));
    }
    this.details.replaceChildren(create("h3", {}, name.textContent), body);
  }

  // A box also matches by what its layer's card says, such as a fused operation or an operand.
  find(text, from) {
    const wanted = text.toLowerCase(), has = (item) => item.textContent.toLowerCase().includes(wanted);
    const boxes = all(".node", this.graph), first = (box) => parseInt(box.dataset.steps);
    let matches = boxes.filter(has);
    if (!matches.length) matches = boxes.filter((box) => has(this.cards[first(box)]));
    const kept = new Set(matches);
    for (const box of boxes) box.classList.toggle("dimmed", !kept.has(box));
    const next = matches.find((box) => first(box) >= from) ?? matches[0];
    if (wanted && next) select(this.number, numbers(next.dataset.steps));
  }
}

const plans = all(".plan"), viewers = [], choices = all(".choice");
const chooser = create("select", { onchange: () => select(chooser.selectedIndex, [0]) });
const standsFor = plans.map(() => []); // by plan and step, the elements in all views
for (const item of all("[data-steps]")) {
  const own = standsFor[planOf(item)];
  for (const step of numbers(item.dataset.steps)) (own[step] ??= []).push(item);
}

// Marks the steps in every view, and scrolls to them in all but the one that was clicked.
function select(number, steps, clicked) {
  choices.forEach((choice, index) => (choice.open = index === number));
  chooser.selectedIndex = number;
  for (const old of all(".selected")) old.classList.remove("selected");
  if (!plans[number]?.querySelector(".canvas")) return;
  (viewers[number] ??= new Viewer(plans[number])).inspect(steps);
  const panes = new Map();
  for (const item of new Set(steps.flatMap((step) => standsFor[number][step]))) {
    item.classList.add("selected");
    const pane = !item.matches(".edge") && item.closest(".lead, .pane, .graph:first-child");
    if (pane && !pane.contains(clicked) && !panes.has(pane)) panes.set(pane, item);
  }
  for (const [pane, item] of panes) {
    reveal(pane.closest(".canvas") ?? pane, pane.querySelector("tr.bad.selected") ?? item);
  }
}

const root = document.querySelector(".graphconv");
root.classList.add("interactive");
let pressed;
root.onmousedown = (event) => (pressed = event);
root.onclick = (event) => {
  const isDrag = event.detail && Math.hypot(event.x - pressed.x, event.y - pressed.y) > 4;
  const item = !isDrag && event.target.closest("th, [data-go], [data-steps]:not(.edge)");
  if (!item) return;
  if (item.matches("th")) return sortBy(item);
  select(planOf(item), numbers(item.dataset.go ?? item.dataset.steps), item);
};
all(".timeline").forEach(enhanceTimeline);
chooser.append(...choices.map((choice) => new Option(choice.firstChild.textContent)));
choices[0]?.before(chooser);
const start = root.querySelector("tr.bad[data-steps]") ?? root.querySelector(".lead [data-steps]");
select(start ? planOf(start) : 0, start ? numbers(start.dataset.steps) : [0]);
