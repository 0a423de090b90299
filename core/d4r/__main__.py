from d4r.cli import main

main()
