name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"  # weekly: every test on every stack, as in `ci/test full`
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      environments: ${{ steps.list.outputs.environments }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        run: |
          pipx install "$(grep '^tox==' ci/tools.txt)"
          pipx inject tox "$(grep '^tox-uv==' ci/tools.txt)"
          echo "environments=$(tox list -d --no-desc | jq -Rnc '[inputs]')" >> "$GITHUB_OUTPUT"

  test:
    needs: list
    name: ${{ matrix.environment }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.list.outputs.environments) }}
    steps:
      - uses: actions/checkout@v7
      - run: ci/test -e ${{ matrix.environment }}
        env:
          TEST_SCOPE: ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && 'full' || 'assigned' }}
          UV_TORCH_BACKEND: cpu
