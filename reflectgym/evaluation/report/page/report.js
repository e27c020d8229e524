"use strict";
// Text from models and tools enters the page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f7d4f", "#3568b0", "#c2571a", "#8455b5", "#b8374f", "#8a7414", "#1b7f8c", "#a6489a", "#66707c", "#7a5236"];
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const short = (value) => new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(value);
const several = data.groups.length > 1;

function html(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const key = (name, index) => html("span", {}, html("span", { className: "swatch", style: `background:${colour(index)}` }), name);

function offer(id, anything, choices) {
  const options = choices.map((choice) => html("option", { value: choice }, choice));
  byId(id).append(...(anything ? [html("option", { value: "" }, anything)] : []), ...options);
  byId(id).hidden = choices.length < 2;
}

function ticks(low, high) {
  const rough = (high - low) / 4, unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((times) => times * unit >= rough), found = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) found.push(count * step + 0);
  return found;
}

function chart(metric) {
  const lines = data.groups.map((group) => group.curves[metric]?.[byId("axis").value]);
  const drawn = lines.filter(Boolean), figure = svg("svg", { viewBox: "0 0 360 220", role: "img", "aria-label": metric });
  if (!drawn.length) return "";
  const right = Math.max(...drawn.flatMap((line) => line.x)) || 1;
  const bottom = Math.min(...drawn.flatMap((line) => line.low)) - 1e-3, top = Math.max(...drawn.flatMap((line) => line.high)) + 1e-3;
  const x = (value) => 42 + (value / right) * 300, y = (value) => 196 - ((value - bottom) / (top - bottom)) * 186;
  for (const value of ticks(bottom, top)) {
    figure.append(svg("line", { x1: 42, x2: 342, y1: y(value), y2: y(value) }));
    figure.append(svg("text", { x: 37, y: y(value) + 4, "text-anchor": "end" }, short(value)));
  }
  for (const value of ticks(0, right)) figure.append(svg("text", { x: x(value), y: 213, "text-anchor": "middle" }, short(value)));
  lines.forEach((line, index) => {
    if (!line) return;
    const points = (values) => values.map((value, at) => `${x(line.x[at])},${y(value)}`);
    const band = [...points(line.high), ...points(line.low).reverse()].join(" ");
    const stroke = { stroke: colour(index), "stroke-width": 1.8, "stroke-linecap": "round", "stroke-dasharray": index < COLOURS.length ? "" : "4" };
    figure.append(svg("polygon", { points: band, fill: colour(index), opacity: 0.13 }));
    figure.append(svg("path", { d: `M${points(line.y)[0]}L${points(line.y).join("L")}`, fill: "none", ...stroke }, svg("title", {}, data.groups[index].label)));
  });
  return html("figure", {}, html("figcaption", {}, metric), figure);
}

function drawCharts() {
  byId("charts").replaceChildren(...[data.metric, "return", byId("extra").value].map(chart));
}

function drawBars(id, field, names, text) {
  const total = (group, sign) => Object.values(group[field]).reduce((sum, value) => sum + Math.max(0, sign * value), 0);
  const widest = Math.max(...data.groups.flatMap((group) => [total(group, 1), total(group, -1)]));
  byId(id).parentElement.hidden = !widest;
  const entry = (name, index) => {
    const values = data.groups.map((group) => group[field][name] ?? 0);
    return values.some(Boolean) ? key(several ? name : `${name} ${text(values[0])}`, index) : "";
  };
  byId(id).append(html("div", { className: "legend" }, ...names.map(entry)));
  for (const group of data.groups) {
    const whole = field === "outcomes" ? total(group, 1) : widest;
    const bar = (sign) => {
      const parts = names.map((name, index) => {
        const value = group[field][name] ?? 0, share = (sign * value) / whole, style = `width:${100 * share}%;background:${colour(index)}`;
        return share > 0 ? html("span", { style, title: `${name}: ${text(value)}` }, share > 0.06 ? text(value) : "") : "";
      });
      return html("div", { className: "bar" }, ...parts);
    };
    byId(id).append(several ? group.label : "", bar(1));
    if (total(group, -1)) byId(id).append(html("span", { className: "note" }, "less these negative parts"), bar(-1));
  }
}

function facts(pairs) {
  const given = pairs.filter(([, value]) => value !== null && value !== "");
  return html("dl", {}, ...given.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function stepFacts(step) {
  const said = step.reflection;
  const rewards = Object.entries(step.rewards).map(([name, value]) => `${name} ${signed(value)}`);
  return [
    ["Reflection", said && `${[said.verdict, said.next].filter(Boolean).join(", ")}: ${said.text}`],
    ["Thought", step.thought],
    ...step.calls.flatMap((call) => [
      ["Call", `${call.name} ${call.arguments}`],
      [call.met ? "Result, needed" : call.status === "ok" ? "Result" : call.status.replace("_", " "), call.text],
    ]),
    ["Answer", step.answer],
    ["As written", step.written],
    ["To mend", step.problems.join("\n")],
    ["Rewards", rewards.join(" · ")],
    ["Turn", step.turn ?? null],
    ["User", step.user ?? null],
  ];
}

function taskFacts(episode) {
  const about = [episode.id, episode.run, ...episode.tags, episode.stop].filter(Boolean).join(" · ");
  return [["Question", episode.question], ["Gold", episode.gold.join("; ")], ["Task", about], ["Error", episode.error]];
}

function episodeRow(episode) {
  const cells = [episode.question, episode.answer ?? "", episode.return?.toFixed(2) ?? ""].map((text) => html("span", {}, text));
  const row = html("details", { className: "episode" }, html("summary", {}, key(episode.outcome, data.outcomes.indexOf(episode.outcome)), ...cells));
  row.addEventListener("toggle", () => row.append(facts(taskFacts(episode)), ...episode.steps.map(stepFacts).map(facts)), { once: true });
  return row;
}

const signed = (value) => `${value < 0 ? "" : "+"}${value.toFixed(3)}`;
const trainingGroups = data.groups.flatMap((group) => group.training_groups.map((one) => ({ ...one, method: group.label })));

function turn(step, isShared) {
  const [low, high] = step.advantage_range, range = low === high ? "" : ` (${signed(low)} to ${signed(high)})`;
  const rewards = Object.entries(step.rewards).filter(([, value]) => value).map(([name, value]) => `${name} ${signed(value)}`);
  return html(
    "div",
    { className: `turn ${step.advantage > 0 ? "up" : step.advantage < 0 ? "down" : ""}` },
    html("b", {}, `Advantage ${signed(step.advantage)}${range}`),
    html("span", { className: "note" }, [rewards.join(" · ") || "No reward", ...(isShared ? ["shared with its trunk"] : [])].join(" · ")),
    html("span", {}, step.action),
    html("span", { className: "note" }, step.observation),
  );
}

function drawGroup() {
  const group = trainingGroups[byId("group").value];
  const column = (episode) => {
    const heading = html("b", {}, `Return ${episode.return.toFixed(2)}, ${episode.success ? "solved" : "not solved"}`);
    return html("div", { className: "column" }, heading, ...episode.steps.map((step, index) => turn(step, index < episode.shared_steps)));
  };
  byId("task").replaceChildren(facts([["Question", group.question], ["Gold", group.gold.join("; ")], ["Task", `${group.task_id} · ${group.run}`]]));
  byId("columns").replaceChildren(...[...group.episodes].sort((a, b) => b.return - a.return).map(column));
}

const episodes = data.groups.flatMap((group) => group.episodes.map((episode) => Object.assign(episode, { method: group.label })));
const played = data.groups.flatMap((group) => Object.values(group.outcomes)).reduce((sum, count) => sum + count, 0);
let matching = [];

function wordsOf(episode) {
  const values = () => [taskFacts(episode), ...episode.steps.map(stepFacts)].flat().map(([, value]) => value);
  return (episode.words ??= values().join("\n").toLowerCase());
}

function showMore() {
  const shown = byId("episodes").childElementCount;
  byId("episodes").append(...matching.slice(shown, shown + PAGE).map(episodeRow));
  byId("more").hidden = shown + PAGE >= matching.length;
}

function filter() {
  const [search, method, outcome, tag] = ["search", "method", "outcome", "tag"].map((id) => byId(id).value);
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  matching = episodes.filter(
    (episode) =>
      (!method || episode.method === method) &&
      (!outcome || episode.outcome === outcome) &&
      (!tag || episode.tags.includes(tag)) &&
      words.every((word) => wordsOf(episode).includes(word)),
  );
  const sample = episodes.length < played ? `, which are the first of ${played} in all` : "";
  byId("count").textContent = `${matching.length} of ${episodes.length}${sample}`;
  byId("episodes").replaceChildren();
  showMore();
}

const distinct = (values) => [...new Set(values)];
const metrics = distinct(data.groups.flatMap((group) => Object.keys(group.curves)));
byId("learning").hidden = !metrics.length;
byId("bars").hidden = byId("browser").hidden = !played;
offer("extra", "", metrics);
byId("extra").value = "entropy";
if (several) byId("legend").append(...data.groups.map((group, index) => (Object.keys(group.curves).length ? key(group.label, index) : "")));
drawCharts();
drawBars("rewards", "rewards", distinct(data.groups.flatMap((group) => Object.keys(group.rewards))), (value) => value.toFixed(2));
drawBars("failures", "outcomes", data.outcomes, String);
offer("method", "Every method", data.groups.map((group) => group.label));
offer("outcome", "Every outcome", data.outcomes.filter((name) => episodes.some((episode) => episode.outcome === name)));
offer("tag", "Every kind of task", distinct(episodes.flatMap((episode) => episode.tags)).sort());
filter();
byId("training").hidden = !trainingGroups.length;
byId("group").append(...trainingGroups.map((group, value) => html("option", { value }, `${several ? `${group.method}, step` : "Step"} ${group.step}`)));
byId("group").addEventListener("input", drawGroup);
if (trainingGroups.length) drawGroup();
for (const id of ["axis", "extra"]) byId(id).addEventListener("input", drawCharts);
for (const id of ["search", "method", "outcome", "tag"]) byId(id).addEventListener("input", filter);
byId("more").addEventListener("click", showMore);
