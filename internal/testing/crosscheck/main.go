// Crosscheck type-checks a package for other systems, in a small part of the time that compiling it takes.
// It finds a name that a system lacks, and a function with no body there. It neither assembles nor links.
//
//	crosscheck PACKAGE GOOS-GOARCH...
package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"
)

// listed is what `go list` says of a package.
type listed struct {
	ImportPath, Dir string
	GoFiles, SFiles []string
	ImportMap       map[string]string
	Module          struct{ Main bool }
}

type importer func(path string) (*types.Package, error)

func (i importer) Import(path string) (*types.Package, error) { return i(path) }

var (
	positions = token.NewFileSet()
	parsed    = map[string]*ast.File{} // the targets share most files
)

func main() {
	log.SetFlags(0)
	debug.SetGCPercent(400)
	if len(os.Args) < 3 {
		log.Fatal("usage: crosscheck PACKAGE GOOS-GOARCH...")
	}
	for _, target := range os.Args[2:] {
		if err := checkTarget(os.Args[1], target); err != nil {
			log.Fatalf("%s: %v", target, err)
		}
	}
}

func checkTarget(root, target string) error {
	system, machine, _ := strings.Cut(target, "-")
	list := exec.Command("go", "list", "-deps", "-json=ImportPath,Dir,GoFiles,SFiles,ImportMap,Module", root)
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+system, "GOARCH="+machine), os.Stderr
	text, err := list.Output()
	if err != nil {
		return err
	}
	checked := map[string]*types.Package{"unsafe": types.Unsafe}
	for packages := json.NewDecoder(bytes.NewReader(text)); packages.More(); { // each comes after its imports
		var p listed
		if err := packages.Decode(&p); err != nil {
			return err
		}
		if checked[p.ImportPath] == nil {
			if checked[p.ImportPath], err = checkPackage(p, machine, checked); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkPackage reads only the declarations of another module's package.
func checkPackage(p listed, machine string, checked map[string]*types.Package) (*types.Package, error) {
	var files []*ast.File
	for _, name := range p.GoFiles {
		file, err := parse(filepath.Join(p.Dir, name), p.Module.Main)
		if err != nil {
			return nil, err
		}
		if p.Module.Main && len(p.SFiles) == 0 {
			if err := checkBodies(file); err != nil {
				return nil, err
			}
		}
		files = append(files, file)
	}
	var faults error
	config := types.Config{
		Importer:         importer(func(path string) (*types.Package, error) { return checked[cmp.Or(p.ImportMap[path], path)], nil }),
		Sizes:            types.SizesFor("gc", machine),
		IgnoreFuncBodies: !p.Module.Main,
		Error:            func(err error) { faults = errors.Join(faults, err) },
	}
	result, _ := config.Check(p.ImportPath, positions, files, nil)
	return result, faults
}

func parse(path string, withBodies bool) (file *ast.File, err error) {
	if parsed[path] != nil {
		return parsed[path], nil
	}
	if file, err = parser.ParseFile(positions, path, nil, parser.SkipObjectResolution); err != nil {
		return nil, err
	}
	for _, declaration := range file.Decls {
		if function, ok := declaration.(*ast.FuncDecl); ok && function.Body != nil && !withBodies {
			function.Body.List = nil // most of the memory
		}
	}
	parsed[path] = file
	return file, nil
}

func checkBodies(file *ast.File) error {
	for _, declaration := range file.Decls {
		if function, ok := declaration.(*ast.FuncDecl); ok && function.Body == nil {
			return fmt.Errorf("%s: %s has no body and no assembly", positions.Position(function.Pos()), function.Name)
		}
	}
	return nil
}
