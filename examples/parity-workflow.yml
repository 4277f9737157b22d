# Copy to .github/workflows/, and set ONNXLOSS_REPOSITORY (a repository variable) to the git URL of onnxloss.
name: ONNX parity

on: [push, pull_request]

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    env:
      MODEL: distilgpt2
      SOURCE: ${{ vars.ONNXLOSS_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "onnxloss[cpu] @ git+$SOURCE"
      - name: Export
        run: onnxloss export "$MODEL" -o exported
      - name: Check
        run: onnxloss check exported --junit parity.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: parity
          path: parity.xml
