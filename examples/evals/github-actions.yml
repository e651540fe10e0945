# Copy to .github/workflows/evals.yml. Cases are in evals/cases/, and the pinned result is evals/baseline.json.
name: evals

on:
  push:
    branches: [main, develop]
  pull_request:
    branches: [main]
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:
    inputs:
      pin:
        description: Pin this run as the new baseline
        type: boolean

permissions:
  contents: read

env:
  AGENT: python -m my_agent

jobs:
  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.15", cache: pip}
      - run: pip install -r requirements.txt # with spanledger in it
      - run: >
          spanledger eval run evals/cases --command "$AGENT"
          --priority P1 --parallel 8 --timeout 30 --total-timeout 900 --min-pass-rate 0.95
          --report-json reports/smoke.json --report-junit reports/smoke.xml
          --report-markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with: {name: smoke, path: reports}

  nightly:
    needs: smoke
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 70
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version: "3.15", cache: pip}
      - run: pip install -r requirements.txt
      - if: hashFiles('evals/baseline.json') != '' && !inputs.pin
        run: echo "SPANLEDGER_EVAL_BASELINE=evals/baseline.json" >> "$GITHUB_ENV"
      - run: >
          spanledger eval run evals/cases --command "$AGENT"
          --repeats 4 --parallel 16 --timeout 60 --total-timeout 3600 --min-pass-rate 0.9
          --report-json reports/nightly.json --report-junit reports/nightly.xml
          --report-markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with: {name: nightly, path: reports}
      # Runs only on a manual dispatch with `pin`. A push with the job's own token triggers no new run.
      - if: inputs.pin
        run: |
          spanledger eval baseline reports/nightly.json evals/baseline.json
          git add evals/baseline.json
          git -c user.name=ci -c user.email=ci@example.com commit -m "Pin a new eval baseline"
          git push
