# `uv run nox -s docs` builds the manual into site/.
site_name: looprig-trio
strict: true # a warning fails the build
use_directory_urls: false # so that site/index.html opens with no server
hooks: [docs/outside_pages.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /examples/*
  !/examples/index.md
  /LICENSE.md

nav:
  - Home: index.md
  - Tutorial:
      - tutorial.md
      - coming-from.md
      - examples/index.md
  - Guides:
      - Building an agent:
          - sessions.md
          - tools.md
          - workflows.md
          - models.md
          - mcp.md
          - hooks.md
          - conversations.md
          - hustles.md
          - workspaces.md
          - foreign.md
          - testing.md
          - testing-real-code.md
      - Running it:
          - deploying.md
          - tenants.md
          - on-call.md
          - console.md
          - shutdown.md
          - asyncio.md
          - http.md
          - ag-ui.md
          - observing.md
          - chat.md
          - timeline.md
  - Reference:
      - limits.md
      - errors.md
      - cli.md
      - stores.md
      - journal.md
      - API:
          - api/index.md
          - api/looprig_trio.md
          - api/event.md
          - api/messages.md
          - api/errors.md
          - api/tools.md
          - api/models.md
          - api/testing.md
          - api/hosts.md
          - api/serve.md
          - api/foreign.md
          - api/protocols.md
          - api/storage.md
          - api/actors.md
      - CHANGELOG.md
  - Design:
      - architecture.md
      - kernel.md
      - The fleet simulator: simulator.md
      - performance.md
      - CONTRIBUTING.md

theme:
  name: material
  font: false # the site loads no font from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the anchors that GitHub makes

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"`/]+' # so that "submit" finds "ctx.submit(input)"
  - autorefs:
      resolve_closest: true
  - mkdocstrings:
      handlers:
        python:
          paths: [., actors]
          options:
            docstring_style: null # they are plain Markdown
            extensions: [docs/attrs_signatures.py]
            filters: ["!^_"]
            inherited_members: true
            line_length: 100
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
