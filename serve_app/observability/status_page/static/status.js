import { badge, bar, byId, element, whole } from "./dom.js";
import { Throughput } from "./throughput.js";

const STALLED_FROM_S = 30; // as the alert SlotwiseEngineStalled
const MANY_SHIFTS = 100; // as the alert SlotwiseRunawayShifts
const TREND_POINTS = 61;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const percent = (part, all) => `${whole(all ? (100 * part) / all : 0)}%`;
const number = (value, tone = "") => element("td", `number ${value ? tone : "faint"}`, whole(value));
const blocks = (state) => state.used_blocks + state.cached_blocks + state.free_blocks;
const waiting = (state) => sum(Object.values(state.waiting));

function wideRow(tag, className, ...children) {
  const cell = element(tag, className, ...children);
  cell.colSpan = byId("slots").tHead.rows[0].cells.length;
  return element("tr", "", cell);
}

function slotRow(slot) {
  const { kept_tokens: kept, dropped_tokens: dropped, active_tokens: active, n_ctx } = slot;
  const row = element(
    "tr",
    "slot",
    element("td", "", slot.tenant),
    element("td", "faint", slot.state),
    // Dropped tokens grow without bound, and would crowd out the window itself.
    bar({ kept, dropped: Math.min(dropped, n_ctx / 2), active }, n_ctx - kept - active),
    ...[kept, dropped, active, n_ctx].map((value) => number(value)),
    number(slot.shifts, slot.shifts >= MANY_SHIFTS ? "bad" : ""),
  );
  row.title = `${slot.request_id}: ${whole(slot.prompt_tokens)} tokens in, ${whole(slot.output_tokens)} out`;
  return row;
}

function replicaRows(state) {
  const load = state.num_slots
    ? `${state.busy_slots} of ${state.num_slots} busy · KV ${percent(state.used_blocks, blocks(state))}`
    : "embeddings";
  const ranks = state.ranks > 1 ? ` · ${state.ranks} ranks` : "";
  const heading = [state.model, element("span", "faint", `replica ${state.replica}${ranks} · ${load}`)];
  if (state.failed) heading.push(badge("bad", "failed"));
  if (state.step_age_s > STALLED_FROM_S) heading.push(badge("bad", `stalled for ${whole(state.step_age_s)} s`));
  const rows = element("tbody", "", wideRow("th", "", ...heading), ...state.slots.map(slotRow));
  const hidden = state.busy_slots - state.slots.length;
  if (hidden > 0) rows.append(wideRow("td", "faint", `${hidden} held by other tenants`));
  return rows;
}

function tenantRows(replicas, rates, capacity) {
  const tenants = new Map();
  const tenant = (name) => tenants.get(name) ?? tenants.set(name, { name, slots: 0, waiting: 0 }).get(name);
  for (const state of replicas) {
    for (const slot of state.slots) tenant(slot.tenant).slots += 1;
    for (const [name, count] of Object.entries(state.waiting)) if (count) tenant(name).waiting += count;
  }
  for (const name of rates.keys()) tenant(name);

  const starved = ({ name, slots, waiting }) => waiting > 0 && slots === 0 && !rates.has(name);
  return [...tenants.values()]
    .sort((a, b) => starved(b) - starved(a) || a.name.localeCompare(b.name))
    .map((row) =>
      element(
        "tr",
        "",
        element("td", "", row.name, starved(row) ? badge("warn", "starved") : ""),
        bar({ active: row.slots }, capacity - row.slots),
        number(row.slots),
        number(row.waiting, "warn"),
        number(rates.get(row.name) ?? 0),
      ),
    );
}

/** Draws what GET /status answers. One view serves one key, since totals differ from key to key. */
export class StatusView {
  #throughput = new Throughput();
  #trend = [];

  show(unordered) {
    const order = (state) => `${state.model} ${state.replica}`;
    const replicas = [...unordered].sort((a, b) => order(a).localeCompare(order(b)));
    const total = (field) => sum(replicas.map((state) => state[field]));
    const rates = this.#throughput.update(replicas, performance.now());
    const pool = sum(replicas.map(blocks));

    byId("busy").textContent = whole(total("busy_slots"));
    byId("capacity").textContent = `of ${whole(total("num_slots"))}`;
    byId("waiting").textContent = whole(sum(replicas.map(waiting)));
    byId("kv-used").textContent = percent(total("used_blocks"), pool);
    byId("kv-cached").textContent = `+ ${percent(total("cached_blocks"), pool)} cached`;
    this.#showThroughput(sum([...rates.values()]));

    byId("slots").replaceChildren(byId("slots").tHead, ...replicas.map(replicaRows));
    byId("no-replicas").hidden = replicas.length > 0;
    byId("tenants").replaceChildren(...tenantRows(replicas, rates, total("num_slots")));
    byId("no-tenants").hidden = byId("tenants").rows.length > 0;
  }

  #showThroughput(rate) {
    byId("throughput").textContent = whole(rate);
    this.#trend = [...this.#trend, rate].slice(-TREND_POINTS);
    const [peak, start] = [Math.max(1, ...this.#trend), TREND_POINTS - this.#trend.length];
    const points = this.#trend.map((value, index) => `${start + index},${19 - (16 * value) / peak}`);
    byId("trend").setAttribute("points", points.join(" "));
  }
}
