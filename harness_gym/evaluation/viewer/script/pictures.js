// Screenshots: putting them into an episode, and stepping through them enlarged.

let gallery = { figures: [], place: 0 };

async function addPictures(article, episode) {
  const images = article.querySelectorAll("img[data-picture]");
  const sources = images.length ? await unpack(`pictures-${episode.id}`) : [];
  for (const image of images) {
    const source = sources?.[image.dataset.picture];
    if (source) {
      image.src = source;
      Object.assign(image.parentElement, { tabIndex: 0, role: "button", ariaLabel: "Enlarge the screenshot" });
    } else {
      image.closest("figure").replaceWith(element("span", { class: "tag" }, "image left out"));
    }
  }
}

function enlarge(event) {
  const figure = event.target.closest(".shot > div")?.parentElement;
  if (!figure) return;
  event.preventDefault();
  const figures = [...figure.closest("article").querySelectorAll(".shot")];
  gallery = { figures, place: figures.indexOf(figure) };
  stepThrough(0);
  byId("lightbox").showModal();
}

function stepThrough(by) {
  const { figures } = gallery;
  gallery.place = Math.min(Math.max(gallery.place + by, 0), figures.length - 1);
  const figure = figures[gallery.place].cloneNode(true);
  const image = figure.querySelector("img");
  figure.style.setProperty("--aspect", image.getAttribute("width") / image.getAttribute("height"));
  figure.firstChild.removeAttribute("tabindex");
  byId("enlarged").replaceChildren(figure);
  update(byId("position"), `${gallery.place + 1} of ${figures.length}`);
}
