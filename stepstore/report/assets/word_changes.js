// Finding the words that two texts do not share.
// Chinese and Japanese have no spaces, so there each character is a word. So is each punctuation mark.
const WORD_WITH_SPACE = /\s*(?:(?:(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}])[\p{L}\p{N}\p{M}'’])+|\S)|\s+/gu;
const MOST_COMPARED_WORDS = 1000;

/** Split two texts into words. Each is [word, whether it is compared and outside their longest common subsequence]. */
function wordChanges(...texts) {
  const words = texts.map((text) => text.match(WORD_WITH_SPACE) ?? []);
  const [left, right] = words.map((own) => own.slice(0, MOST_COMPARED_WORDS).map((word) => word.trim()));
  // common[i][j] is the length of the longest common subsequence of the words from i on and from j on.
  const common = Array.from({ length: left.length + 1 }, () => new Uint16Array(right.length + 1));
  for (let i = left.length - 1; i >= 0; i--) {
    for (let j = right.length - 1; j >= 0; j--) {
      common[i][j] = left[i] === right[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const kept = [new Set(), new Set()];
  for (let i = 0, j = 0; i < left.length && j < right.length; ) {
    if (left[i] === right[j]) {
      kept[0].add(i++);
      kept[1].add(j++);
    } else if (common[i + 1][j] >= common[i][j + 1]) i++;
    else j++;
  }
  return words.map((own, side) => own.map((word, at) => [word, at < MOST_COMPARED_WORDS && !kept[side].has(at)]));
}

/** Make an element of each word. The changed ones get the tag `mark`, if there is one. */
function wordElements(words, mark) {
  const made = document.createDocumentFragment();
  for (const [word, isChanged] of words)
    made.appendChild(element(isChanged && mark ? mark : "span", "", word)).dataset.word = "";
  return made;
}
