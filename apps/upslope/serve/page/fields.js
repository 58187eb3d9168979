// The form's controls, each made from its field's schema.

import {$, $$, element} from "./dom.js";
import {schemas} from "./model.js";
import {labelOf} from "./wording.js";

export const form = $("#order");

/** Tells the form's parts that a script has changed it. */
export const announceChange = () => form.dispatchEvent(new Event("input"));

const arriving = new Set();

/** Makes a handler of `fill`, which puts something slow in the form, such as a file from the server. */
export const filling = fill => async (...values) => {
  const work = fill(...values);
  arriving.add(work);
  await work.finally(() => arriving.delete(work));
};

/** An order waits for this, so that it lacks nothing that the user has asked for. */
export const whenFilled = () => Promise.all(arriving);

function controlFor(name, schema) {
  const placeholder = [schema.default ?? "auto"].flat().join(" ");
  if (schema.enum) {
    const usual = element("optgroup", {label: "Default"}, new Option(placeholder, ""));
    return element("select", {}, usual, ...schema.enum.map(choice => new Option(choice, choice)));
  }
  if (schema.type === "boolean") return element("input", {type: "checkbox"});
  if (schema.type === "string") return element("textarea", {rows: 1, placeholder: schema.default ?? ""});
  if (schema.type === "array") return element("input", {placeholder});
  // A seed may have more digits than a number input keeps.
  if (name === "seed") return element("input", {inputMode: "numeric", placeholder: "random", autocomplete: "off"});
  const step = schema.type === "integer" ? 1 : "any";
  return element("input", {type: "number", min: schema.minimum ?? "", max: schema.maximum ?? "", step, placeholder});
}

function fieldFor(name, showsHelp) {
  const schema = schemas[name];
  const id = `field-${name}`;
  const control = Object.assign(controlFor(name, schema), {id, name, title: schema.description});
  return element("div", {className: "field"},
    element("label", {htmlFor: id}, labelOf(name)), control,
    showsHelp && element("small", {className: "quiet"}, schema.description));
}

/** index.html places the common fields. Any other that the server describes goes under a heading of its own. */
export function buildFields() {
  for (const field of $$(".field", form)) field.remove();
  for (const row of $$("[data-fields]", form)) {
    row.append(...row.dataset.fields.split(" ").filter(name => name in schemas).map(name => fieldFor(name, false)));
  }
  for (const name of Object.keys(schemas).filter(name => !form.elements[name])) {
    const isShortcut = schemas[name]["x-group"] === schemas.preset["x-group"];
    $(isShortcut ? "#shortcut-fields" : "#other-fields").append(fieldFor(name, true));
  }
}

function valueOf(control) {
  if (control.type === "checkbox") return control.checked ? "true" : "";
  const isList = schemas[control.name].type === "array";
  return isList ? control.value.match(/[^\s,]+/g) ?? "" : control.value;
}

/** Returns the fields that are filled in, as text or lists of text. */
export function fieldValues() {
  const values = Object.keys(schemas).map(name => [name, valueOf(form.elements[name])]);
  return Object.fromEntries(values.filter(([, value]) => value !== ""));
}

export function setFieldValues(values) {
  for (const name of Object.keys(schemas)) {
    const control = form.elements[name];
    if (control.type === "checkbox") control.checked = values[name] === "true";
    else control.value = [values[name] ?? []].flat().join(" ");
  }
}

/** A closed section says how many of its fields differ from their defaults. */
export function updateBadges() {
  const isSet = control => !["", String(schemas[control.name].default)].includes(String(valueOf(control)));
  for (const section of $$("details", form)) {
    $(".badge", section).textContent = $$("[name]", section).filter(isSet).length || "";
  }
}
