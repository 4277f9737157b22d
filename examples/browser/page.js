// Scores typed text with the folder model/ beside this file.
const [input, button, status, list] = ["text", "score", "status", "tokens"].map((id) => document.getElementById(id));

async function read(name) {
  const response = await fetch(`model/${name}`);
  if (!response.ok) throw new Error(`model/${name} gave HTTP ${response.status}.`);
  return new Uint8Array(await response.arrayBuffer());
}

/** The text of each token. A character that takes several tokens goes with the last of them. */
function pieces(tokenizer, ids) {
  let shown = 0;
  return ids.map((_, place) => {
    const decoded = tokenizer.decode(ids.slice(0, place + 1));
    const whole = place === ids.length - 1 ? decoded : decoded.replace(/\uFFFD+$/, "");
    const piece = whole.slice(shown);
    shown += piece.length;
    return piece;
  });
}

function item(piece, loss) {
  const [box, token, figure] = ["li", "span", "small"].map((tag) => document.createElement(tag));
  token.textContent = piece;
  figure.textContent = loss === null ? "-" : loss.toFixed(3);
  box.style.background = `rgb(255 140 0 / ${Math.min((loss ?? 0) / 15, 1)})`;
  box.append(token, figure);
  return box;
}

async function show({ tokenizer, score }) {
  button.disabled = true;
  status.textContent = "Scoring…";
  list.replaceChildren();
  await new Promise((resolve) => setTimeout(resolve, 50)); // the run blocks the page, so let it paint first
  try {
    const { ids, losses, loss, perplexity } = await score(input.value);
    list.append(...pieces(tokenizer, ids).map((piece, place) => item(piece, place ? losses[place] : null)));
    status.textContent = `Perplexity ${perplexity.toFixed(2)}, loss ${loss.toFixed(5)}, scored tokens ${ids.length - 1}`;
  } catch (error) {
    status.textContent = error.message ?? error;
  }
  button.disabled = false;
}

try {
  const { load } = await import("../javascript/scorer.js"); // here, so that a missing library is reported too
  const scorer = await load(read);
  button.addEventListener("click", () => show(scorer));
  button.disabled = false;
  status.textContent = "Ready.";
} catch (error) {
  status.textContent = `Loading failed: ${error.message ?? error}`;
}
