# Prometheus alert rules for hugepaged. Their tests are in the source, in tests/alerts.yml.
groups:
  - name: hugepaged
    rules:
      - alert: HugepagedDown
        # A target is ours by its job, by its pod's label, or by what it served before it went down.
        expr: |
          up == 0 and on (job, instance) (
            up{job="hugepaged"}
            or up{app_kubernetes_io_name="hugepaged"}
            or last_over_time(hugepaged_healthy[1h])
            or ALERTS{alertname="HugepagedDown"}
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hugepaged does not answer. Huge pages stay as they are, and bloat is not recovered.

      - alert: HugepagedUnhealthy
        expr: hugepaged_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hugepaged cannot do its job. Run hugepagectl status and hugepagectl doctor.

      - alert: HugepagedReloadRefused
        expr: hugepaged_trouble{kind="reload-refused"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config on disk is refused, so the next start will fail. Run hugepagectl status.

      - alert: HugepagedPaused
        expr: hugepaged_paused == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: hugepaged has been paused for a day. Run hugepagectl resume.

      - alert: HugepagedMemoryStaysShort
        # Without managed huge pages, the shortage is none of the daemon's business.
        expr: hugepaged_recovering > 0 and on (job, instance) hugepaged_budget_used_bytes{rule=""} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Bloat recovery cannot end a shortage of memory. hugepagectl status says where.

      - alert: HugepagedFragmented
        expr: hugepaged_trouble{kind="fragmented"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Hot memory waits, as no huge page is free. Run hugepagectl physical.

      - alert: HugepagedBudgetSpent
        expr: sum without (rule, state) (hugepaged_resident_bytes{state=~"max-huge|rule-max-huge"}) > 1024 * 1024 * 1024
        for: 6h
        labels: {severity: info}
        annotations:
          summary: More than 1 GiB of hot memory waits for a budget. Consider raising it.

      - alert: HugepagedRuleMatchesNothing
        # The hosts of a fleet share their rules, and each runs only some of the programs.
        expr: sum by (job, rule) (hugepaged_rule_processes) == 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: A rule has matched no process on any host for a day.
