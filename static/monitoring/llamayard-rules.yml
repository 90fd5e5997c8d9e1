# Where only the panel knows enough to judge, a rule passes the panel's own alert on.
groups:
  - name: llamayard
    rules:
      - alert: LlamayardHotCard
        expr: llamayard_gpu_temperature_celsius >= 85
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is at {{ $value }} °C"
          description: Improve the airflow, or lower its power limit.
      - alert: LlamayardGpuMemoryNearlyFull
        expr: llamayard_gpu_memory_size_bytes - llamayard_gpu_memory_used_bytes <= 512 * 1024^2
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} has {{ $value | humanize1024 }}B free"
          description: Leave 1 to 2 GiB free on each card.
      - alert: LlamayardLowUtilisation
        expr: llamayard_alerts_open{kind="low_utilisation"} > 0
        labels: { severity: warning }
        annotations:
          summary: "A server on {{ $labels.node }} leaves its GPUs under 60% while it generates"
          description: Try a larger batch. Servers with weights in RAM are left out.
      - alert: LlamayardSlowGeneration
        expr: llamayard_server_generation_tokens_per_second < 10 and llamayard_server_requests_answering == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} generates {{ $value | humanize }} tok/s"
          description: Check its threads, and the PCIe width of its cards.
      - alert: LlamayardNarrowPcieLink
        expr: llamayard_gpu_pcie_lanes <= 4 and llamayard_gpu_utilisation_ratio >= 0.1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} runs at x{{ $value }}"
          description: Try another slot or riser.
      - alert: LlamayardMissingGpu
        expr: llamayard_alerts_open{kind="missing_gpu"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} has lost a GPU"
          description: It is often a power cable.
      - alert: LlamayardSwapping
        expr: llamayard_node_swapping_bytes_per_second > 1024^2
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} is swapping"
          description: Turn off --no-mmap and --mlock, or take a smaller quant.
      - alert: LlamayardLowDisk
        expr: llamayard_node_disk_free_bytes < 5 * 1024^3
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} has {{ $value | humanize1024 }}B of disk free"
          description: Delete models or builds.
      - alert: LlamayardCrashLoop
        expr: increase(llamayard_server_restarts[10m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} keeps crashing on {{ $labels.node }}"
          description: Its page in the panel has the cause.
      - alert: LlamayardSilentNode
        expr: llamayard_node_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} has stopped reporting"
          description: Its servers may well be running.
      - alert: LlamayardRentedMachineIdle
        expr: llamayard_alerts_open{kind="idle_rented"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} is rented and idle"
          description: Stop it if nobody needs it.
      - alert: LlamayardPanelDown
        expr: up{job="llamayard"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The panel does not answer Prometheus"
          description: Servers keep running, but no request reaches them.
