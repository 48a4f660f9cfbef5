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

  const [reasoning, answer] = [element("p", "reasoning"), element("p", "answer")];
  const outcome = element("p", "outcome faint", "…");
  follow(() =>
    byId("messages").append(
      element("div", "message user", ...pictures.map(thumbnail), question),
      element("div", "message assistant", reasoning, answer, outcome),
    ),
  );
  setRunning(new AbortController());
  try {
    for await (const event of stream("v1/chat/completions", request, running.signal)) {
      const delta = event.choices[0]?.delta ?? {};
      follow(() => {
        reasoning.append(delta.reasoning_content ?? "");
        answer.append(delta.content ?? "");
        if (event.slotwise) outcome.textContent = describe(event);
      });
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    follow(() => (outcome.textContent = stopped ? "Stopped." : error.message));
    if (!stopped) outcome.className = "outcome bad";
    if (!stopped && !answer.textContent) byId("prompt").value ||= question;
  }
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
