import { stream } from "./api.js";
import { byId, element, whole } from "./dom.js";

let history = [];
let running = null; // the AbortController of the answer under way

export function offerModels(names) {
  const select = byId("model");
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

function settings() {
  const filled = [...byId("settings").querySelectorAll("[name]")].filter((input) => input.value.trim());
  return Object.fromEntries(
    filled.map((input) => [input.name, input.type === "number" ? input.valueAsNumber : input.value.trim()]),
  );
}

function describe({ slotwise, timings }) {
  const adjusted = Object.entries(slotwise.adjusted).map(([name, value]) => `${name} set to ${value}`);
  return [
    `${whole(timings.predicted_n)} tokens`,
    `${whole(timings.predicted_per_second)} tokens/s`,
    `ended by ${slotwise.stop_reason}`,
    slotwise.shifts && `${whole(slotwise.shifts)} shifts, ${whole(slotwise.dropped_tokens)} tokens dropped`,
    slotwise.truncated_tokens && `${whole(slotwise.truncated_tokens)} tokens of old turns out of sight`,
    ...adjusted,
    slotwise.ignored.length && `no effect: ${slotwise.ignored.join(", ")}`,
    `seed ${slotwise.seed}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Applies a change to the log, and follows it unless the reader has scrolled up. */
function follow(change) {
  const log = byId("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

/**
 * Shows an answer as it streams in, at most once a frame. Each drawing lays out the whole text, so one for
 * every event would fall behind a fast model and leave the page no time for a click on Stop.
 */
class Reply {
  reasoning = element("p", "reasoning");
  answer = element("p", "answer");
  #undrawn = [];

  add(delta) {
    if (!this.#undrawn.length) requestAnimationFrame(() => this.draw());
    this.#undrawn.push(delta);
  }

  draw() {
    const deltas = this.#undrawn.splice(0);
    const text = (field) => deltas.map((delta) => delta[field] ?? "").join("");
    follow(() => {
      this.reasoning.append(text("reasoning_content"));
      this.answer.append(text("content"));
    });
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

const thumbnail = (url) => Object.assign(element("img", "picture"), { src: url, alt: "A picture that you sent" });

async function ask(question, pictures) {
  const turns = history; // Clear replaces `history`, and this answer must not enter the new one
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const turn = { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
  const system = byId("system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns, turn];
  const request = { model: byId("model").value, messages, stream: true, truncation: "shift", ...settings() };

  const reply = new Reply();
  const { reasoning, answer } = reply;
  const outcome = element("p", "outcome faint", "…");
  follow(() =>
    byId("messages").append(
      element("div", "message user", ...pictures.map(thumbnail), question),
      element("div", "message assistant", reasoning, answer, outcome),
    ),
  );
  setRunning(new AbortController());
  let [ending, failed] = ["", false];
  try {
    for await (const event of stream("v1/chat/completions", request, running.signal)) {
      reply.add(event.choices[0]?.delta ?? {});
      if (event.slotwise) ending = describe(event);
    }
  } catch (error) {
    failed = !running.signal.aborted;
    ending = failed ? error.message : "Stopped.";
  }
  reply.draw(); // the history needs the whole answer now, and a tab in the background gets no frames
  follow(() => (outcome.textContent = ending));
  if (failed) outcome.className = "outcome bad";
  if (failed && !answer.textContent) byId("prompt").value ||= question;
  if (answer.textContent) turns.push(turn, { role: "assistant", content: answer.textContent });
  setRunning(null);
}

export function startChat() {
  const [form, prompt] = [byId("chat-form"), byId("prompt")];
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const question = prompt.value.trim();
    const files = [...byId("pictures").files];
    if (!(question || files.length) || running) return;
    prompt.value = byId("pictures").value = "";
    ask(question, await Promise.all(files.map(asDataUrl)));
  });
  // A browser cannot point at a wrong value that is folded away.
  form.addEventListener("invalid", () => (form.querySelector("details").open = true), true);
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    byId("messages").replaceChildren();
  });
}
