# The lint environment of tox.ini, so that the hook and CI use the same releases of ruff and mypy.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: ci/test -e lint
        language: unsupported
        types: [python]
        pass_filenames: false
