site_name: orca
site_dir: build/manual
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
hooks: [scripts/mkdocs_hooks.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: /data/README.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - ensemble.md
  - Tables of events: [events.md, recommendations.md, forecasts.md]
  - Preparing data: [data.md, tables.md, shards.md, large-data.md]
  - Training: [training.md, time.md, recipes.md, lightning.md, callbacks.md, custom-steps.md, search.md, recovery.md, retraining.md]
  - Using a model: [prediction.md, decisions.md, serving.md, spark-ml.md]
  - Clusters: [scaling.md, sharding.md, deployment.md, performance.md]
  - Reference: [api.md, troubleshooting.md, migration.md, CHANGELOG.md]
  - Changing orca: [architecture.md, contributing.md]
