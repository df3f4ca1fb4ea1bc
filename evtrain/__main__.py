from evtrain.cli import main

raise SystemExit(main())
