// Keeps the overview live. The server draws every part; this only swaps in those that changed.

const byId = (id) => document.getElementById(id);
// A page opened as user:password@host cannot fetch addresses that inherit those credentials.
const address = (route) => new URL(route, location.origin + location.pathname);
let unreachable = false;

function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

async function refresh() {
  const reply = await fetch(address(location.search));
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    if (next.innerHTML === part.innerHTML) continue;
    document.adoptNode(next);
    await Promise.allSettled([...next.querySelectorAll("img")].map((image) => image.decode()));
    part.replaceWith(next);
  }
}

async function keepLive() {
  const started = performance.now();
  try {
    if (!document.hidden) await refresh();
    if (unreachable) notify("");
    unreachable = false;
  } catch {
    notify("The service does not answer. This page will catch up when it does.");
    unreachable = true;
  }
  // Watching a large sweep must not take the machine from it.
  setTimeout(keepLive, Math.max(1500, 5 * (performance.now() - started)));
}

async function post(route, body) {
  const reply = await fetch(address(route), { method: "POST", body });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.detail);
  return answer;
}

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset.post) return;
  try {
    await post(target.dataset.post);
    notify("");
    await refresh();
  } catch (error) {
    notify(error.message);
  }
});

byId("submit").addEventListener("submit", async (event) => {
  event.preventDefault();
  const output = byId("answer");
  output.className = "";
  try {
    const answer = await post(`v1/${event.submitter.value}`, byId("spec").value);
    if (answer.id) {
      output.textContent = `Queued as ${answer.id}.`;
      history.replaceState(null, "", `?sweep=${answer.id}`);
      await refresh();
    } else {
      output.textContent =
        `${answer.exact ? "" : "About "}${answer.trials.to_run} trials to run and ` +
        `${answer.trials.cached} cached: about ${Math.ceil(answer.seconds)} s of training.`;
    }
  } catch (error) {
    output.className = "fault";
    output.textContent = error.message;
  }
});

setTimeout(keepLive, 1000);
