import sys

from jaxq.cli import main

main(["serve", *sys.argv[1:]])
