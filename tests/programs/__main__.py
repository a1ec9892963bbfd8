from tests.programs.command import main

main()
