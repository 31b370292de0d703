// The monitor, which reads /status each second.

import { byId, element, number, request } from "./common.js";

const POINTS = 30; // in a plot
const TIERS = ["disk", "ram", "device"]; // by the map's digit
const NAMES = { gpu: "GPU", ram: "RAM", disk: "Disk" };
const COUNTERS = { decode: "decoded_tokens", prefill: "prefilled_tokens" };
const rates = { decode: [], prefill: [] };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const percent = (part, whole) => (whole ? `${number((100 * part) / whole, 1)}%` : "–");
const size = (bytes) => (bytes >= 2 ** 30 ? `${number(bytes / 2 ** 30, 1)} GiB` : `${number(Math.ceil(bytes / 2 ** 20))} MiB`);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// Only a change is written, since a screen reader may announce each write.
function show(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Clears a canvas, and gives it one pixel for each of the screen's.
function penFor(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  return canvas.getContext("2d");
}

function plot(canvas, values) {
  const pen = penFor(canvas);
  const [step, top] = [canvas.width / POINTS, Math.max(1, ...values)];
  for (let index = 0; index < POINTS; index++) {
    const value = values[values.length - POINTS + index] ?? 0;
    const height = Math.max(2 * devicePixelRatio, (canvas.height * value) / top);
    pen.fillStyle = colour(value ? "device" : "line");
    pen.fillRect(Math.round(index * step), canvas.height - height, Math.max(1, Math.floor(step) - 1), height);
  }
}

// By the engine's own clock, because a prefill chunk can outlast many polls and is counted when it ends.
function showRate(phase, status, before) {
  const [tokens, seconds] = [COUNTERS[phase], `${phase}_seconds`].map((name) => status[name] - before[name]);
  const rate = tokens > 0 && seconds > 0 ? tokens / seconds : 0;
  rates[phase] = [...rates[phase], rate].slice(-POINTS);
  if (rate) show(phase, number(rate, rate < 1000 ? 1 : 0));
  byId(phase).classList.toggle("idle", !rate);
  plot(byId(`${phase}-plot`), rates[phase]);
}

function drawMap({ layers, count, tiers }) {
  const canvas = byId("map");
  const pen = penFor(canvas);
  const colours = TIERS.map(colour);
  const edges = (cells, pixels) => Array.from({ length: cells + 1 }, (_, index) => Math.round((index * pixels) / cells));
  const [xs, ys] = [edges(count, canvas.width), edges(layers, canvas.height)];
  const gap = canvas.width / count >= 6 && canvas.height / layers >= 4 ? 1 : 0;
  for (let layer = 0; layer < layers; layer++) {
    for (let expert = 0; expert < count; expert++) {
      pen.fillStyle = colours[tiers[layer * count + expert]];
      pen.fillRect(xs[expert], ys[layer], xs[expert + 1] - xs[expert] - gap, ys[layer + 1] - ys[layer] - gap);
    }
  }
}

const legendEntry = (kind, name, figure) => element("span", "", element("i", kind), `${name} `, element("b", "", figure));

// A title, a stacked bar and its legend. The bar is full at `scale`.
function meter(title, parts, scale) {
  const pieces = parts.map(({ kind, value }) => {
    const piece = element("i", kind);
    piece.style.width = `${(100 * value) / scale}%`;
    return piece;
  });
  const legend = parts.map(({ kind, name, figure }) => legendEntry(kind, name, figure));
  return [element("h3", "", ...title), element("div", "bar", ...pieces), element("p", "legend", ...legend)];
}

function showExperts({ experts, expert_uses: uses, memory_bytes: memory }) {
  const names = { device: "gpu" in memory ? "GPU" : "CPU pool", ram: "RAM", disk: "Disk" };
  const held = (tier) => number(experts.tiers.split(TIERS.indexOf(tier)).length - 1);
  drawMap(experts);
  show("shape", experts.layers ? `${experts.layers} layers × ${experts.count}` : "");
  const places = Object.entries(names).map(([tier, name]) => legendEntry(tier, name, held(tier)));
  byId("places").replaceChildren(...(experts.layers ? places : []));

  const total = sum(Object.values(uses));
  const parts = Object.entries(uses).map(([tier, value]) => {
    const kind = TIERS.includes(tier) ? tier : "device";
    return { kind, value, name: names[kind], figure: percent(value, total) };
  });
  byId("hits").replaceChildren(...(total ? meter(["Hit rates"], parts, total) : []));
}

function showMemory(memory) {
  const tiers = Object.entries(memory).map(([tier, uses]) => [tier, uses, sum(Object.values(uses))]);
  const kinds = [...new Set(tiers.flatMap(([, uses]) => Object.keys(uses)))];
  const scale = Math.max(...tiers.map(([, , total]) => total));
  const meters = tiers.filter(([, , total]) => total).map(([tier, uses, total]) => {
    const parts = Object.entries(uses).filter(([, value]) => value).map(([use, value]) => (
      { kind: `use-${kinds.indexOf(use) % 7}`, value, name: use.replaceAll("_", " "), figure: size(value) }
    ));
    return element("div", "meter", ...meter([`${NAMES[tier] ?? tier} `, element("b", "", size(total))], parts, scale));
  });
  byId("memory").replaceChildren(...meters);
}

function showStatus(status, before) {
  show("model", `${status.model} · context of ${number(status.context)}`);
  byId("thinking-label").hidden = !status.can_think;
  for (const phase in COUNTERS) showRate(phase, status, before);
  show("running", number(status.running));
  show("waiting", number(status.waiting));
  show("cached", percent(status.cached_tokens, status.cached_tokens + status.prefilled_tokens));
  byId("drafts").hidden = !status.drafted_tokens;
  show("accepted", percent(status.accepted_tokens, status.drafted_tokens));
  byId("progress").value = status.progress;
  show("stage", `${status.starting}: ${number(100 * status.progress)}%`);
  showExperts(status);
  showMemory(status.memory_bytes);
}

// Its words and its class.
function healthOf(status) {
  if (!status) return ["no connection", "bad"];
  if (status.starting) return ["starting", ""];
  return status.healthy ? ["ready", "good"] : ["the engine has failed", "bad"];
}

for (let before = null; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
  const status = await request("/status").then((response) => response.json()).catch(() => null);
  if (status) showStatus(status, before ?? status);
  before = status;
  const [health, kind] = healthOf(status);
  show("health", health);
  byId("health").className = kind;
  byId("starting").hidden = !status?.starting;
  byId("monitor").classList.toggle("stale", !status);
}
