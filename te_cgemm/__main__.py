from te_cgemm._src.tools.commands import main

if __name__ == "__main__":
    main()
