# Values for the Helm chart of prometheus-adapter. The backlog is the commands that run or could run.
# It counts those that run so that busy workers are kept, and leaves out those that wait for others.
rules:
  external:
    - seriesQuery: towline_tasks_waiting{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {as: towline_backlog}
      metricsQuery: >-
        sum(towline_tasks_waiting{<<.LabelMatchers>>,handler="towline.exec"}
        - towline_tasks_blocked{<<.LabelMatchers>>}
        + towline_tasks_running{<<.LabelMatchers>>})
