//! Builds an [`Expr`] from tokens by recursive descent.

use std::ops::Range;

use super::lexer::{self, Token};
use super::{Comparison, Expr, Function, MAX_DEPTH, MAX_LENGTH, Scope, SyntaxError, SyntaxErrorKind};

/// Parses `source`, which may name only what `scope` offers.
pub fn parse(source: &str, scope: Scope) -> Result<Expr, SyntaxError> {
    if source.chars().count() > MAX_LENGTH {
        return Err(SyntaxError { kind: SyntaxErrorKind::TooLong, range: 0..source.len() });
    }
    let mut parser = Parser { source, scope, tokens: lexer::tokens(source)?, next: 0, nesting: 0 };
    let parsed = parser.or()?;
    if parser.peek().is_some() { Err(parser.unexpected()) } else { Ok(parsed.expr) }
}

struct Parser<'a> {
    source: &'a str,
    scope: Scope<'a>,
    tokens: Vec<(Token<'a>, Range<usize>)>,
    next: usize,
    /// How many operands are being parsed, which bounds the recursion. Parentheses add to this, but not to a
    /// tree's height.
    nesting: usize,
}

struct Tree {
    expr: Expr,
    height: usize,
}

type Parsed = Result<Tree, SyntaxError>;

impl<'a> Parser<'a> {
    fn or(&mut self) -> Parsed {
        self.chain(&Token::Or, Self::and, Expr::Or)
    }

    fn and(&mut self) -> Parsed {
        self.chain(&Token::And, |parser| parser.comparison(true), Expr::And)
    }

    fn chain(
        &mut self,
        operator: &Token,
        operand: fn(&mut Self) -> Parsed,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Parsed {
        let first = operand(self)?;
        if self.peek() != Some(operator) {
            return Ok(first);
        }
        let mut operands = vec![first];
        while self.take(operator) {
            operands.push(operand(self)?);
        }
        self.parent_of(operands, join)
    }

    /// Parses `==` and `!=` if `equality` is set, or else the orderings, which bind more tightly.
    fn comparison(&mut self, equality: bool) -> Parsed {
        let operand = |parser: &mut Self| if equality { parser.comparison(false) } else { parser.unary() };
        let mut left = operand(self)?;
        while let Some(&Token::Compare(operator)) = self.peek()
            && matches!(operator, Comparison::Equal | Comparison::NotEqual) == equality
        {
            self.next += 1;
            let right = operand(self)?;
            let expr = Expr::Compare(left.expr.into(), operator, right.expr.into());
            left = self.node(expr, left.height.max(right.height))?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Parsed {
        self.nesting += 1;
        if self.nesting > MAX_DEPTH {
            return Err(self.at_previous(SyntaxErrorKind::TooDeep));
        }
        let tree = if self.take(&Token::Mark('!')) {
            let operand = self.unary()?;
            self.node(Expr::Not(operand.expr.into()), operand.height)
        } else {
            self.operand()
        };
        self.nesting -= 1;
        tree
    }

    fn operand(&mut self) -> Parsed {
        let base = match self.peek().cloned() {
            Some(Token::Literal(value)) => {
                self.next += 1;
                return self.node(Expr::Literal(value), 0);
            }
            Some(Token::Name(name)) => self.name(name)?,
            _ => {
                self.expect('(')?;
                let group = self.or()?;
                self.expect(')')?;
                group
            }
        };
        self.accessors(base)
    }

    fn accessors(&mut self, mut base: Tree) -> Parsed {
        loop {
            let bracket = self.take(&Token::Mark('['));
            if !bracket && !self.take(&Token::Mark('.')) {
                return Ok(base);
            }
            base = if self.take(&Token::Mark('*')) {
                self.node(Expr::Wildcard(base.expr.into()), base.height)?
            } else {
                let index = if bracket { self.or()? } else { self.property()? };
                self.node(Expr::Index(base.expr.into(), index.expr.into()), base.height.max(index.height))?
            };
            if bracket {
                self.expect(']')?;
            }
        }
    }

    fn property(&mut self) -> Parsed {
        let Some(&Token::Name(name)) = self.peek() else { return Err(self.unexpected()) };
        self.next += 1;
        self.node(Expr::Literal(name.into()), 0)
    }

    fn name(&mut self, name: &str) -> Parsed {
        let range = self.tokens[self.next].1.clone();
        let fail = |kind| SyntaxError { kind, range: range.clone() };
        self.next += 1;
        let offered = self.scope.iter().any(|known| known.eq_ignore_ascii_case(name));
        let function = Function::named(name);
        if !self.take(&Token::Mark('(')) {
            if !offered || function.is_some_and(Function::is_situational) {
                return Err(fail(SyntaxErrorKind::UnknownContext(name.into())));
            }
            return self.node(Expr::Context(name.to_lowercase()), 0);
        }
        let function = function
            .filter(|function| offered || !function.is_situational())
            .ok_or_else(|| fail(SyntaxErrorKind::UnknownFunction(name.into())))?;
        let mut arguments = Vec::new();
        while !self.take(&Token::Mark(')')) {
            if !arguments.is_empty() {
                self.expect(',')?;
            }
            arguments.push(self.or()?);
        }
        function.check_arity(arguments.len()).map_err(fail)?;
        self.parent_of(arguments, |arguments| Expr::Call(function, arguments))
    }

    /// Builds the node whose operands are `children`.
    fn parent_of(&self, children: Vec<Tree>, join: impl FnOnce(Vec<Expr>) -> Expr) -> Parsed {
        let height = children.iter().map(|child| child.height).max().unwrap_or(0);
        self.node(join(children.into_iter().map(|child| child.expr).collect()), height)
    }

    fn node(&self, expr: Expr, height_below: usize) -> Parsed {
        if height_below >= MAX_DEPTH {
            return Err(self.at_previous(SyntaxErrorKind::TooDeep));
        }
        Ok(Tree { expr, height: height_below + 1 })
    }

    fn peek(&self) -> Option<&Token<'a>> {
        self.tokens.get(self.next).map(|(token, _)| token)
    }

    fn take(&mut self, token: &Token) -> bool {
        let found = self.peek() == Some(token);
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, mark: char) -> Result<(), SyntaxError> {
        if self.take(&Token::Mark(mark)) { Ok(()) } else { Err(self.unexpected()) }
    }

    fn unexpected(&self) -> SyntaxError {
        match self.tokens.get(self.next) {
            Some((_, range)) => SyntaxError {
                kind: SyntaxErrorKind::Unexpected(self.source[range.clone()].into()),
                range: range.clone(),
            },
            None => self.at_previous(SyntaxErrorKind::UnexpectedEnd),
        }
    }

    fn at_previous(&self, kind: SyntaxErrorKind) -> SyntaxError {
        let range = self.tokens[..self.next].last().map_or(0..0, |(_, range)| range.clone());
        SyntaxError { kind, range }
    }
}
