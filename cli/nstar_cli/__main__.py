from nstar_cli.main import main

main()
