// Keeping the place of each box that scrolls, in the key `at-` and its id.
// A place names an element and not a number of pixels, so that it also holds in a window of another size.
// "here_0.4" is the box's current element, 40% down the box. "12_0.4" is its 13th landmark, 40% of which is scrolled past.
const LANDMARKS = "h2, h3, p, dd, tr, .picture, figcaption, .entry, .map, .chart, [data-step], [data-word]";
const QUIET_MILLISECONDS = 150;
const scrollers = [...document.querySelectorAll(".scrolls")];
// A hidden part keeps its old content, which a fresh page does not have.
const landmarksIn = (box) => [...box.querySelectorAll(LANDMARKS)].filter((each) => each.checkVisibility());
const isVisible = (box) => box.clientHeight > 0;

/** Describe what the address says of a box: its place, and all that its content depends on. */
function wantedOf(box) {
  const [view, key] = [currentView(), `at-${box.id}`];
  return JSON.stringify([key, ...(DEPENDS_ON[key] ?? [])].map((each) => view[each]));
}

/** The element that is open or chosen in a box. */
const currentIn = (box) => [...box.querySelectorAll(".current")].find((each) => each.getClientRects().length);

function isInSight(box, target) {
  const [outer, inner] = [box.getBoundingClientRect(), target.getBoundingClientRect()];
  return inner.top >= outer.top - 1 && Math.min(inner.bottom, inner.top + outer.height / 2) <= outer.bottom + 1;
}

/** Scroll a box, and never the page, until an element inside it shows. */
function reveal(box, target) {
  if (!target || isInSight(box, target)) return;
  const [outer, inner] = [box.getBoundingClientRect(), target.getBoundingClientRect()];
  box.scrollTop += inner.top - outer.top - Math.max(0, (outer.height - inner.height) / 2);
}

function placeOf(box) {
  const { top, height } = box.getBoundingClientRect();
  const current = currentIn(box);
  const isInPlace = current && isInSight(box, current);
  if (!box.scrollTop && (!current || isInPlace)) return null;
  if (isInPlace) return `here_${((current.getBoundingClientRect().top - top) / height).toFixed(3)}`;
  const landmarks = landmarksIn(box);
  const at = landmarks.findIndex((each) => each.getBoundingClientRect().bottom > top + 1);
  const first = landmarks[at]?.getBoundingClientRect();
  return first ? `${at}_${((top - first.top) / first.height).toFixed(3)}` : null;
}

function scrollToPlace(box, place) {
  const [name, fraction] = place?.split("_") ?? [];
  const current = currentIn(box);
  const target = name === "here" ? current : name && landmarksIn(box)[Number(name)];
  box.scrollTop = 0;
  if (target) {
    const [outer, inner] = [box.getBoundingClientRect(), target.getBoundingClientRect()];
    box.scrollTop = inner.top - outer.top + fraction * (name === "here" ? -outer.height : inner.height);
  }
  if (!target || name === "here") reveal(box, current);
}

/** Scroll boxes to where the address says, unless they are there. Their content must have been drawn. */
function restorePlaces(boxes = scrollers) {
  for (const box of boxes.filter((each) => isVisible(each) && each.placed !== wantedOf(each))) {
    scrollToPlace(box, currentView()[`at-${box.id}`]);
    box.placed = wantedOf(box);
  }
}

/** A hidden box loses its scroll position, so it must be placed again when it returns. */
function forgetHiddenPlaces() {
  for (const box of scrollers.filter((each) => !isVisible(each))) box.placed = null;
}

let remembering;
/** Write the places into the address. A box that has not been placed yet would overwrite where it is to go. */
function rememberPlaces() {
  clearTimeout(remembering);
  const placed = scrollers.filter((box) => isVisible(box) && box.placed === wantedOf(box));
  amend(Object.fromEntries(placed.map((box) => [`at-${box.id}`, placeOf(box)])));
  for (const box of placed) box.placed = wantedOf(box);
}

/** Browsers limit how often the address may change, so this waits until the scrolling has paused. */
function rememberSoon() {
  clearTimeout(remembering);
  remembering = setTimeout(rememberPlaces, QUIET_MILLISECONDS);
}

for (const box of scrollers) box.addEventListener("scroll", rememberSoon);
