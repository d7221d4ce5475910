site_name: raypipe
theme: {name: readthedocs, highlightjs: false}  # It would load a script from the network.
extra_css: [site.css]
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}  # The types stand in the signatures.
            extensions: [docs/plain_returns.py]
            heading_level: 3
            inherited_members: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Home: index.md
  - Guides: [tutorial.md, validating.md, cluster.md, refresh.md]
  - Input: [input.md, assays.md, reference-data.md]
  - Methods:
      [verdict.md, pathme.md, maui.md, supervision.md, explanation.md, evaluation.md, predict.md,
       cell-lines.md, papers.md]
  - Reference: [running.md, settings.md, python.md, report.md, benchmarks.md, architecture.md]
