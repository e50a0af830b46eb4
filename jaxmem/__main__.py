from jaxmem.cli import main

main()
