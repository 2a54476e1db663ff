from evalshard.cli import main

main()
