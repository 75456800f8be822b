// One task: what it was given, and how it ended.

import { h } from "./dom.js";
import { bytes, duration, plain, plural, shellWord, span, words } from "./format.js";
import { titleOf } from "./groups.js";
import { ago, badge, card, chips, name } from "./parts.js";
import { ask, link, secondsSince } from "./session.js";

const TONES = { running: "busy", succeeded: "good", failed: "bad" };

const block = (title, aside, text) => card(title, h("span.quiet", aside), h("pre", plain(text)));

// `end` says which part of it the server has kept.
function excerpt(title, data, end, type = "") {
  if (data.size === 0) return null;
  const size = bytes(data.size);
  const part = data.cut > 0 ? `the ${end} ${bytes(data.size - data.cut)} of ${size}` : size;
  const about = [type, data.text === null ? `${size}, not text` : part].filter(Boolean).join(" · ");
  if (data.text === null) return card(title, h("span.quiet", name(about)));
  return block(title, name(about), data.text);
}

function outputOf(output) {
  if (output.data) return excerpt("Output", output.data, "first", output.type);
  return [
    excerpt("Standard error", output.stderr, "last"),
    excerpt("Standard output", output.stdout, "last"),
  ];
}

function factsOf({ task, result, output }) {
  const execution = result?.execution;
  const worker = execution?.worker || task.worker;
  return [
    worker && ["on ", name(worker)],
    task.dispatch_time && `held for ${span(secondsSince(task.dispatch_time))}`,
    execution?.attempts > 0 && `ran ${duration(execution.run_time)}`,
    execution && plural(execution.attempts, "attempt"),
    output?.stdout && (output.signal ? `signal ${output.signal}` : `exit code ${output.exit_code}`),
    task.generation > 0 && `retried by request ${plural(task.generation, "time")}`,
    execution && ["ended ", ago(execution.finish_time)],
  ];
}

export const task = {
  section: "groups",

  async load({ id, index }) {
    const [view, { group }] = await Promise.all([ask("task", { id, index }), ask("group", { id })]);
    return { ...view, group };
  },

  show(view) {
    const { group, task, command, input, output } = view;
    const failure = view.result?.failure;
    const state = words(task.state);
    const cause = failure?.cause && { id: failure.cause.group_id, index: failure.cause.index };
    const facts = factsOf(view).filter(Boolean);
    return [
      h(
        "div.title",
        h(
          "h1",
          h("a", { href: link("group", { id: group.id }) }, name(titleOf(group))),
          h("span", `#${task.index}`),
        ),
        badge(state, TONES[state] ?? "quiet"),
        chips([view.handler]),
      ),
      h(
        "div.facts",
        facts.map((fact) => h("span", fact)),
      ),
      failure &&
        h(
          "section.card.failure",
          h(
            "div.head",
            h("h2", words(failure.reason)),
            cause && h("a", { href: link("task", cause) }, "The task that failed first →"),
          ),
          h("pre", plain(failure.message)),
        ),
      failure?.stack_trace ? block("Stack trace", null, failure.stack_trace) : null,
      output && outputOf(output),
      command && block("Command", name(command.folder), command.argv.map(shellWord).join(" ")),
      excerpt("Input", input.data, "first", input.type),
    ];
  },
};
