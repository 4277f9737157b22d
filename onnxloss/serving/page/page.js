// Whatever comes from the user or the model is set as textContent, and never as HTML.

const DARKEST_BITS = 16;
const ALTERNATIVES = 5;
const byId = (id) => document.getElementById(id);

let task = null;
let pieces = []; // what is shown: {element, tokens}
let chosen = 0;
let running = null;

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.status === 401) {
    byId("key-row").hidden = false;
    throw new Error(headers.Authorization ? "That is not the server's key." : "Enter the server's key.");
  }
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error.message);
  return reply;
}

function say(message, failed = false) {
  byId("status").textContent = message;
  byId("status").classList.toggle("failed", failed);
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

async function meetModel() {
  const [model] = (await call("v1/models")).data;
  task = model.task;
  byId("model").textContent = ` to ${model.id}`;
  byId("source-row").hidden = task !== "seq2seq";
}

async function score() {
  running?.abort();
  const { signal } = (running = new AbortController());
  byId("result").hidden = true;
  byId("notices").replaceChildren();
  say("Scoring…");
  try {
    if (task === null) await meetModel();
    if (task === "seq2seq" && !byId("source").value) throw new Error("Enter the source that the text follows from.");
    const contexts = task === "seq2seq" ? [byId("source").value] : null;
    const body = { texts: [byId("text").value], contexts, rank: true, top_k: ALTERNATIVES };
    show((await call("score", body, signal)).results[0]);
  } catch (error) {
    if (!signal.aborted) say(error.message, true);
  }
}

function show(result) {
  if (!result.tokens) return say("There is nothing to score. Enter a longer text.", true);
  const name = task === "masked" ? "Pseudo-perplexity" : "Perplexity";
  const bits = (result.loss / Math.LN2).toFixed(2);
  say(`${name} ${result.perplexity?.toFixed(2) ?? "∞"}: ${bits} bits a token, over ${result.tokens} tokens.`);
  byId("notices").replaceChildren(...result.notices.map((notice) => element("li", notice.message)));

  // The first tokens of a character that has several are empty, so they are shown with its last.
  pieces = [];
  const shown = document.createDocumentFragment();
  let tokens = [];
  for (const token of result.per_token) {
    tokens.push(token);
    if (token.token === "") continue;
    pieces.push({ element: shown.appendChild(shaded(tokens, pieces.length)), tokens });
    tokens = [];
  }
  byId("tokens").replaceChildren(shown);
  byId("result").hidden = false;
  chosen = 0;
  choose(0);
}

function bitsOf(tokens) {
  const scored = tokens.filter((token) => token.top);
  return scored.length ? scored.reduce((sum, token) => sum + (token.loss ?? Infinity), 0) / Math.LN2 : null;
}

function shaded(tokens, index) {
  const span = element("span", tokens.at(-1).token);
  const bits = bitsOf(tokens);
  span.style.setProperty("--shade", Math.min((bits ?? 0) / DARKEST_BITS, 1));
  span.classList.toggle("unscored", bits === null);
  span.dataset.index = index;
  span.tabIndex = -1;
  return span;
}

// Only the chosen token is a stop for Tab.
function choose(index) {
  pieces[chosen].element.tabIndex = -1;
  pieces[chosen].element.classList.remove("chosen");
  chosen = index;
  const { element: span, tokens } = pieces[index];
  span.tabIndex = 0;
  span.classList.add("chosen");

  const [bits, first] = [bitsOf(tokens), tokens.find((token) => token.top)];
  let figures = "not scored, since nothing comes before it";
  if (bits !== null) figures = `${bits.toFixed(2)} bits, ${tokens.length > 1 ? `in ${tokens.length} tokens` : `rank ${first.rank}`}`;
  byId("summary").replaceChildren(element("bdi", JSON.stringify(span.textContent)), `: ${figures}`);
  const rows = (first?.top ?? []).map((other) => {
    const row = document.createElement("tr");
    const percent = 100 * Math.exp(other.logprob ?? -Infinity);
    row.append(element("td", JSON.stringify(other.token)), element("td", `${percent.toFixed(2)}%`));
    row.classList.toggle("real", other.id === first.id);
    return row;
  });
  byId("alternatives").replaceChildren(...rows);
}

function chooseTarget(event) {
  if (event.target.dataset.index !== undefined) choose(Number(event.target.dataset.index));
}

byId("tokens").addEventListener("mousemove", chooseTarget);
byId("tokens").addEventListener("focusin", chooseTarget);
byId("tokens").addEventListener("keydown", (event) => {
  const [back, on] = [chosen - 1, chosen + 1];
  const index = { ArrowLeft: back, ArrowUp: back, ArrowRight: on, ArrowDown: on, Home: 0, End: pieces.length - 1 }[event.key];
  if (index === undefined || event.altKey) return;
  event.preventDefault();
  pieces[index]?.element.focus();
});
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  score();
});
byId("form").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) score();
});

meetModel().then(() => say("Ready."), (error) => say(error.message, true));
