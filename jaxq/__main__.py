from jaxq.cli import main

main()
