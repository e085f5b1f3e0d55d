# promtool's tests of packaging/alerts.yml. In each, host a has the fault and the others come close.
rule_files: [../packaging/alerts.yml]
evaluation_interval: 1m

tests:
  - name: down, under whatever name it is scraped
    interval: 1m
    input_series:
      - {series: 'up{job="hugepaged", instance="never-up"}', values: 0x180}
      - {series: 'up{job="kubernetes-pods", app_kubernetes_io_name="hugepaged", instance="pod"}', values: 0x180}
      - {series: 'up{job="memory", instance="a"}', values: 1x4 0x175}
      - {series: 'hugepaged_healthy{job="memory", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="memory", instance="restarted"}', values: 1x4 0x4 1x170}
      - {series: 'hugepaged_healthy{job="memory", instance="restarted"}', values: 1x4 _x5 1x170}
      - {series: 'up{job="kubernetes-pods", app_kubernetes_io_name="other", instance="other"}', values: 0x180}
      - {series: 'up{job="node", instance="a"}', values: 0x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: []}
      - expr: sum by (alertname, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="HugepagedDown", job="hugepaged", instance="never-up"}', value: 1}
          - {labels: '{alertname="HugepagedDown", job="kubernetes-pods", instance="pod"}', value: 1}
          - {labels: '{alertname="HugepagedDown", job="memory", instance="a"}', value: 1}

  - name: unhealthy
    interval: 1m
    input_series:
      - {series: 'hugepaged_healthy{instance="a"}', values: 0x20}
      - {series: 'hugepaged_healthy{instance="briefly"}', values: 1x14 0x5}
      - {series: 'hugepaged_healthy{instance="healthy"}', values: 1x20}
    promql_expr_test:
      - expr: &firing sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="HugepagedUnhealthy", instance="a"}', value: 1}]

  - name: a refused config
    interval: 1m
    input_series:
      - {series: 'hugepaged_trouble{instance="a", kind="reload-refused"}', values: 1x20}
      - {series: 'hugepaged_trouble{instance="mended", kind="reload-refused"}', values: 1x14 0x5}
      - {series: 'hugepaged_trouble{instance="mended", kind="no-pmu"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="HugepagedReloadRefused", instance="a"}', value: 1}]

  - name: a forgotten pause
    interval: 5m
    input_series:
      - {series: 'hugepaged_paused{instance="a"}', values: 1x300}
      - {series: 'hugepaged_paused{instance="since-noon"}', values: 0x150 1x150}
    promql_expr_test:
      - expr: *firing
        eval_time: 25h
        exp_samples: [{labels: '{alertname="HugepagedPaused", instance="a"}', value: 1}]

  - name: short of memory
    interval: 1m
    input_series:
      - {series: 'hugepaged_recovering{instance="a"}', values: 1x40}
      - {series: 'hugepaged_budget_used_bytes{instance="a", rule=""}', values: 2097152x40}
      - {series: 'hugepaged_budget_used_bytes{instance="a", rule="search"}', values: 2097152x40}
      - {series: 'hugepaged_recovering{instance="only-observes"}', values: 1x40}
      - {series: 'hugepaged_budget_used_bytes{instance="only-observes", rule=""}', values: 0x40}
      - {series: 'hugepaged_recovering{instance="has-room"}', values: 0x40}
      - {series: 'hugepaged_budget_used_bytes{instance="has-room", rule=""}', values: 2097152x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="HugepagedMemoryStaysShort", instance="a"}', value: 1}]

  - name: fragmented
    interval: 1m
    input_series:
      - {series: 'hugepaged_trouble{instance="a", kind="fragmented"}', values: 1x70}
      - {series: 'hugepaged_trouble{instance="at-times", kind="fragmented"}', values: 1x30 0 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples: [{labels: '{alertname="HugepagedFragmented", instance="a"}', value: 1}]

  - name: a spent budget, over all of a host's rules
    interval: 5m
    input_series:
      - {series: 'hugepaged_resident_bytes{instance="a", rule="one", state="rule-max-huge"}', values: 600000000x90}
      - {series: 'hugepaged_resident_bytes{instance="a", rule="two", state="max-huge"}', values: 600000000x90}
      - {series: 'hugepaged_resident_bytes{instance="b", rule="one", state="max-huge"}', values: 600000000x90}
      - {series: 'hugepaged_resident_bytes{instance="b", rule="one", state="cold"}', values: 9000000000x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 7h
        exp_samples: [{labels: '{alertname="HugepagedBudgetSpent", instance="a"}', value: 1}]

  - name: a rule that matches on no host
    interval: 5m
    input_series:
      - {series: 'hugepaged_rule_processes{instance="a", rule="typo"}', values: 0x300}
      - {series: 'hugepaged_rule_processes{instance="b", rule="typo"}', values: 0x300}
      - {series: 'hugepaged_rule_processes{instance="a", rule="search"}', values: 0x300}
      - {series: 'hugepaged_rule_processes{instance="b", rule="search"}', values: 2x300}
    promql_expr_test:
      - expr: sum by (alertname, rule) (ALERTS{alertstate="firing"})
        eval_time: 25h
        exp_samples: [{labels: '{alertname="HugepagedRuleMatchesNothing", rule="typo"}', value: 1}]
