// Names reach the page only through `textContent`, so none is parsed as HTML.
export const getElement = id => document.getElementById(id);
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

export function showMessage(text, isError = false) {
  Object.assign(getElement("message"), {textContent: text, className: isError ? "error" : ""});
}
