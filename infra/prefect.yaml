# worker.py deploys this at each start, with the schedule that the workspace's params.yaml gives.
name: plantlab
prefect-version: 3.10.0

pull: [] # the flows are installed in the image

deployments:
  - name: sweep
    entrypoint: flows.sweep.sweep
    work_pool: {name: plantlab}

  - name: study
    entrypoint: flows.study.study
    work_pool: {name: plantlab}

  - name: retrain
    entrypoint: flows.retrain.retrain
    work_pool: {name: plantlab}
    schedules:
      - slug: inbox
        cron: "{{ $RETRAIN_CRON }}"
        timezone: "{{ $RETRAIN_TIMEZONE }}"
        active: "{{ $RETRAIN_ACTIVE }}"
    triggers:
      - expect: [plantlab.photos.arrived]
