name: Ascend report / 昇腾报告
description: What happened on an Ascend card, whether it worked or not
title: "Ascend: "
body:
  - type: textarea
    id: report
    attributes:
      label: Self-test report / 自检报告
      description: |
        Run these, and attach `report.json`. Add `--quick` to the second if time is short.

        ```
        upslope tune --device npu
        upslope selftest --device npu --report report.json
        ```

        The file holds versions, checks, timings and the tuned choices, and no prompts or host names.
        If a command fails before it writes the file, paste what it printed.
    validations:
      required: true
  - type: textarea
    id: driver
    attributes:
      label: Card and driver / 卡与驱动
      description: What `npu-smi info` prints above its list of processes
      render: text
    validations:
      required: true
  - type: textarea
    id: job
    attributes:
      label: Your job / 你的任务
      description: If a job failed, was wrong or was slow, its command and its messages with `UPSLOPE_SYNCHRONIZE=1` set
      render: text
