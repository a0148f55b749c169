from walbeam.cli import main

main()
