from reflectgym.cli.main import main

main()
