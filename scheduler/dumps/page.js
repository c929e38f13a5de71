"use strict";
// Adds an inspector, a search box and an overview to each plan. Names only ever move as text.

function create(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function setAttributes(target, attributes) {
  for (const [name, value] of Object.entries(attributes)) target.setAttribute(name, value);
}

function centreOn(canvas, x, y) {
  canvas.scrollTo(x - canvas.clientWidth / 2, y - canvas.clientHeight / 2);
}

// The whole graph in miniature, with a window that follows the canvas and can be dragged.
function addOverview(canvas, graph) {
  const { width, height } = graph.viewBox.baseVal;
  const overview = document.createElementNS(graph.namespaceURI, "svg");
  const viewBox = graph.getAttribute("viewBox");
  setAttributes(overview, { class: "overview", viewBox, preserveAspectRatio: "none" });
  for (const box of graph.querySelectorAll(".node rect")) overview.append(box.cloneNode());
  const frame = overview.appendChild(document.createElementNS(graph.namespaceURI, "rect"));
  canvas.before(overview);

  const follow = () =>
    setAttributes(frame, {
      class: "window",
      x: canvas.scrollLeft,
      y: canvas.scrollTop,
      width: Math.min(canvas.clientWidth, width),
      height: Math.min(canvas.clientHeight, height),
    });
  const drag = (event) => {
    if (!event.buttons) return;
    const area = overview.getBoundingClientRect();
    const x = ((event.clientX - area.left) / area.width) * width;
    centreOn(canvas, x, ((event.clientY - area.top) / area.height) * height);
  };
  canvas.addEventListener("scroll", follow);
  addEventListener("resize", follow);
  overview.addEventListener("pointerdown", drag);
  overview.addEventListener("pointermove", drag);
  follow();
}

function enhance(plan) {
  const canvas = plan.querySelector(".canvas");
  if (!canvas) return;
  const graph = canvas.querySelector(".graph");
  const nodes = [...graph.querySelectorAll(".node")];
  const cards = [...plan.querySelectorAll(".card")];
  const sources = [...plan.querySelectorAll(".source")];
  const search = create("input", { type: "search", placeholder: "Find a node, kernel or tensor" });
  const details = create("div");
  const inspector = create("aside", { className: "inspector" });
  inspector.append(search, details);
  canvas.after(inspector);
  plan.classList.add("interactive");
  let selected = 0;

  function select(step) {
    selected = step;
    for (const old of plan.querySelectorAll(".selected")) old.classList.remove("selected");
    const related = ["step", "from", "to", "users"].map((key) => `svg [data-${key}~="${step}"]`);
    for (const item of plan.querySelectorAll(related.join())) item.classList.add("selected");
    const [name, body] = cards[step].children;
    const source = sources[cards[step].dataset.program].cloneNode(true);
    const heading = create("h3", { textContent: name.textContent });
    details.replaceChildren(heading, body.cloneNode(true), source);
  }

  function reveal(step) {
    select(step);
    const box = nodes[step].getBBox();
    centreOn(canvas, box.x + box.width / 2, box.y + box.height / 2);
  }

  function find(from) {
    const wanted = search.value.toLowerCase();
    const matches = nodes.map((node) => node.firstChild.textContent.toLowerCase().includes(wanted));
    nodes.forEach((node, step) => node.classList.toggle("dimmed", !matches[step]));
    const next = matches.indexOf(true, from);
    if (wanted && matches.includes(true)) reveal(next < 0 ? matches.indexOf(true) : next);
  }

  nodes.forEach((node, step) => node.addEventListener("click", () => select(step)));
  for (const buffer of plan.querySelectorAll(".buffer")) {
    buffer.addEventListener("click", () => reveal(parseInt(buffer.dataset.users)));
  }
  search.addEventListener("input", () => find(0));
  search.addEventListener("keydown", (event) => event.key === "Enter" && find(selected + 1));

  // Shrinking a little beats scrolling sideways; the type must stay legible.
  const { width, height } = graph.viewBox.baseVal;
  if (height > 1.5 * canvas.clientHeight || width > 1.3 * canvas.clientWidth) {
    addOverview(canvas, graph);
  } else {
    graph.style.cssText = "max-width: 100%; height: auto";
  }
  reveal(0);
}

document.querySelectorAll(".graphconv .plan").forEach(enhance);
