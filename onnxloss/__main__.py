from onnxloss.cli.main import main

main()
