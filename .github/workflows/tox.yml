name: tox
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", env: py310 }
          - { python: "3.11", env: py311 }
          - { python: "3.12", env: py312 }
          - { python: "3.13", env: py313 }
          - { python: "3.10", env: lowest }
          - { python: "3.12", env: slow }
          - { python: "3.12", env: extras }
          - { python: "3.12", env: timm }
          - { python: "3.12", env: wheel }
          - { python: "3.12", env: git }
          - { python: "3.12", env: "lint,types,theory,docs" }
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.env == 'extras'
        run: sudo apt-get update && sudo apt-get install -y wordnet-base
      - run: pip install tox tox-uv
      - run: tox -e ${{ matrix.env }}
      - if: matrix.env == 'wheel'
        uses: actions/upload-artifact@v4
        with: { name: wheel, path: .tox/.pkg*/dist/*.whl, include-hidden-files: true }
      - if: contains(matrix.env, 'docs')
        uses: actions/upload-artifact@v4
        with: { name: manual, path: .tox/site, include-hidden-files: true }
