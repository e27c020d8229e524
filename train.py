import sys

from reflectgym.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
